"""Copies the objects under a prefix into a folder."""

import errno
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from relight.s3.bucket import Bucket
from relight.s3.checksums import matches
from relight.s3.download import Download, is_stamped, stamp
from relight.s3.failures import ObjectChanged, Unreadable
from relight.s3.location import Location, S3Object
from relight.s3.targets import STAGING_DIR, targets_of
from relight.util.errors import CommandError, reason
from relight.util.files import display_path
from relight.util.format import counted, format_bytes
from relight.util.leases import leased
from relight.util.progress import Progress

_THREADS = 16
_PROGRESS_EVERY_S = 0.5
_MAX_PROBLEMS_SHOWN = 5
# These concern one file's name, so the other files can still be staged.
_NAME_ERRORS = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ, errno.EINVAL)
_LOCK = "lock"
_MISMATCH = "it does not match its ETag, in two downloads. If this server's ETags are not MD5 sums, add --no-verify."


@dataclass(kw_only=True)
class TransferStats:
    """Counts the files and bytes of a transfer. Its text is the summary that the user sees."""

    files: int = 0
    total_bytes: int = 0
    fetched_files: int = 0
    fetched_bytes: int = 0
    unchecked_files: int = 0

    def __str__(self) -> str:
        text = f"{counted(self.files, 'file')}, {format_bytes(self.total_bytes, 'MiB')}: "
        text += f"{self.fetched_files} downloaded ({format_bytes(self.fetched_bytes, 'MiB')}), "
        text += f"{self.files - self.fetched_files} unchanged"
        return f"{text}; {self.unchecked_files} checked by size only" if self.unchecked_files else text


def stage(location: Location, folder: Path, progress: Progress, *, verify: bool = True) -> TransferStats:
    """Copy what the folder lacks. Raises CommandError unless every object has arrived."""
    bucket = Bucket(location)
    progress(f"listing {location}")
    if not (objects := _objects_at(location, bucket)):
        hint = "A prefix is a whole folder's name: `data` does not match `data2`."
        raise CommandError(f"{location} holds no objects. {hint}")
    return Transfer(bucket, folder, progress, verify=verify).run(objects)


def _objects_at(location: Location, bucket: Bucket) -> dict[str, S3Object]:
    """Return the objects under the prefix, or the one that it names, by the names that they get in the folder."""

    def single() -> dict[str, S3Object]:
        found = bucket.find(location.prefix) if location.prefix else None
        return {location.default_folder.name: found} if found else {}

    try:
        listed = bucket.list(location.prefix)
    except Unreadable:  # An object may be public in a bucket that cannot be listed.
        with suppress(Unreadable):
            if objects := single():
                return objects
        raise
    # Consoles mark the prefix itself with an empty object, whose last slash obstore drops.
    under = (obj for obj in listed if obj.key.removesuffix("/") != location.prefix)
    return {obj.key.removeprefix(location.key("")): obj for obj in under} or single()


class Transfer:
    """Downloads objects into a folder, in parallel, and checks each file before it gets its name."""

    def __init__(self, bucket: Bucket, folder: Path, progress: Progress, *, verify: bool = True) -> None:
        self._bucket, self._progress, self._verify = bucket, progress, verify
        self._folder, self._staging = folder, folder / STAGING_DIR
        self._stats, self._stats_lock = TransferStats(), threading.Lock()
        self._problems: dict[str, str] = {}  # by the object's name
        self._pending: list[Download] = []

    def run(self, objects: Mapping[str, S3Object]) -> TransferStats:
        """Fetch the objects, which are given by the names that they get in the folder."""
        targets, self._problems = targets_of(objects, self._folder)
        self._stats.files, self._stats.total_bytes = len(targets), sum(obj.size for obj in targets.values())
        shown = display_path(self._folder)
        try:
            # If all is there, nothing is written: the folder may be another user's, or in use by another job.
            if stale := [(target, wanted) for target, wanted in targets.items() if not is_stamped(target, wanted)]:
                # A run folder that comes from a mirror is as private as the one that went there.
                self._folder.mkdir(mode=0o700 if "run.json" in objects else 0o777, parents=True, exist_ok=True)
                waiting = f"waiting for another process that fills {shown}"
                with leased(self._staging / _LOCK, lambda: self._progress(waiting)):
                    self._fetch(stale)
        except OSError as error:
            cause = "it is a file" if self._folder.is_file() else reason(error)
            raise CommandError(f"cannot write to {shown}: {cause}") from error
        finally:
            with suppress(OSError):
                self._staging.rmdir()
        if count := len(self._problems):
            lines = [f"{name!r}: {why}" for name, why in sorted(self._problems.items())[:_MAX_PROBLEMS_SHOWN]]
            if count > len(lines):
                lines.append(f"... and {count - len(lines)} more")
            rest = "; the rest were" if count < len(objects) else ""
            headline = f"{counted(count, 'object')} of {self._bucket.location} could not be staged{rest}:"
            raise CommandError("\n  ".join([headline, *lines]))
        return self._stats

    def _fetch(self, stale: list[tuple[Path, S3Object]]) -> None:
        _in_parallel(self._queue_if_needed, stale, lambda: self._progress("checking the files that are there"))
        self._clear_staging(keep=self._pending)
        for _ in range(2):  # A damaged download is pending again.
            self._download_pending()
        for download in self._pending:
            self._refuse(download, _MISMATCH)
        self._clear_staging(keep=[])

    def _queue_if_needed(self, target: Path, wanted: S3Object) -> None:
        if is_stamped(target, wanted):  # Another node has brought it meanwhile.
            return
        with suppress(OSError, ObjectChanged, Unreadable):
            if target.is_file() and not target.is_symlink() and self._matches(target, wanted):
                stamp(target, wanted)
                return
        self._pending.append(Download(wanted, target, self._staging))

    def _download_pending(self) -> None:
        downloads, self._pending = self._pending, []
        needed_bytes = sum(download.missing_bytes for download in downloads)
        free_bytes = shutil.disk_usage(self._staging).free
        if needed_bytes - sum(_size_on_disk(download.target) for download in downloads) > free_bytes > 0:
            sizes = f"{format_bytes(free_bytes)} free, and {format_bytes(needed_bytes)} are needed"
            raise CommandError(f"{display_path(self._folder)} has {sizes}")
        started, files_before, bytes_before = time.monotonic(), self._stats.fetched_files, self._stats.fetched_bytes

        def report() -> None:
            done_bytes = self._stats.fetched_bytes - bytes_before
            self._progress(
                f"staging {self._bucket.location}: {self._stats.fetched_files - files_before} of "
                f"{counted(len(downloads), 'file')}, {format_bytes(done_bytes)} of {format_bytes(needed_bytes)}, "
                f"{format_bytes(done_bytes / (time.monotonic() - started))}/s",
                done_bytes / needed_bytes if needed_bytes else None,
            )

        pieces = [(download, start) for download in downloads for start in sorted(download.missing)]
        _in_parallel(self._fetch_piece, pieces, report)

    def _fetch_piece(self, download: Download, start: int) -> None:
        try:
            if download.write(start, self._read_piece(download, start)):
                self._finish(download)
        except ObjectChanged as problem:
            if download.wanted.size:
                self._refuse(download, f"{problem}. Stage again to get it as it is now.")
            else:  # The mark of an empty folder, whose last slash obstore has dropped.
                with self._stats_lock:
                    self._stats.files -= 1
        except Unreadable as problem:
            self._refuse(download, problem.why)
        except OSError as error:
            if error.errno not in _NAME_ERRORS:
                raise
            self._refuse(download, reason(error))

    def _read_piece(self, download: Download, start: int) -> Iterator[memoryview]:
        for chunk in self._bucket.read(download.wanted, start, download.end_of(start)):
            with self._stats_lock:
                self._stats.fetched_bytes += chunk.nbytes
            yield chunk

    def _finish(self, download: Download) -> None:
        if (verdict := self._matches(download.partial, download.wanted)) is False:
            download.discard()
            self._pending.append(Download(download.wanted, download.target, self._staging))
            return
        download.finish()
        with self._stats_lock:
            self._stats.fetched_files += 1
            self._stats.unchecked_files += verdict is None

    def _matches(self, file: Path, wanted: S3Object) -> bool | None:
        return matches(self._bucket, file, wanted, verify=self._verify)

    def _refuse(self, download: Download, why: str) -> None:
        self._problems[download.wanted.key.removeprefix(self._bucket.location.key(""))] = why

    def _clear_staging(self, keep: list[Download]) -> None:
        kept = {_LOCK, *(download.partial.name for download in keep)}
        for path in self._staging.iterdir():
            if path.stem not in kept:
                with suppress(OSError):
                    path.unlink()


def _in_parallel(work: Callable[..., None], tasks: Iterable[tuple[object, object]], report: Callable[[], None]) -> None:
    """Call `work(*task)` in threads until one raises. An executor would hold up Ctrl-C while a server is silent."""
    remaining = iter(list(tasks))
    errors: list[BaseException] = []

    def serve() -> None:
        try:
            while not errors and (task := next(remaining, None)):
                work(*task)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(_THREADS)]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join(_PROGRESS_EVERY_S)
            while thread.is_alive():
                report()
                thread.join(_PROGRESS_EVERY_S)
    except BaseException as error:
        errors.append(error)  # So that the threads take no further task.
        raise
    if errors:
        raise errors[0]


def _size_on_disk(file: Path) -> int:
    with suppress(OSError):
        return file.stat().st_size
    return 0
