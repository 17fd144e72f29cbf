"""Keeps a job's mirror up to date: fetches before training, and uploads during it and at the end."""

import threading
from collections.abc import Callable
from typing import Any

from relight.jobs.job import Job
from relight.record.checkpoint.manifest import list_checkpoints
from relight.record.checkpoint.persist import save_every_s
from relight.s3.location import Location
from relight.util.console import say
from relight.util.errors import CommandError, reason
from relight.util.progress import Progress

_CHECKS_PER_SAVE = 8
_POLL_S = 0.2


class MirrorSync:
    """Uploads new checkpoints from a thread of the controller. Does nothing for a job without a mirror."""

    def __init__(self, job: Job, note: Callable[[int | None, str | None], None]) -> None:
        # `note` is told the mirror's newest step, and what is wrong with it.
        self._url, self._run, self._note = job.spec.mirror, job.run, note
        self._mirror: Any = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._send_until_done, daemon=True)
        self._step: int | None = None
        self._problem: str | None = None

    def fetch(self, progress: Progress) -> None:
        """Fetch a newer checkpoint. Fails only if the folder has none: starting anew could replace the mirror's."""
        if self._url and not list_checkpoints(self._run)[0]:
            Location.parse(self._url)
            from relight.s3.outages import outlasting_outages  # Needs the s3 extra, which `parse` has checked.

            return outlasting_outages(lambda: self._connect(progress), progress)
        try:
            self._connect(progress)
        except CommandError as error:
            self._failed(error)

    def start(self) -> None:
        if self._url:
            self._thread.start()

    def finish(self, should_give_up: Callable[[], bool]) -> None:
        self._done.set()
        while self._thread.is_alive() and not should_give_up():
            self._thread.join(_POLL_S)

    def _connect(self, progress: Progress | None) -> None:
        if self._url and self._mirror is None:
            location = Location.parse(self._url)
            from relight.s3.mirror import Mirror  # Needs the s3 extra, which `parse` has checked.

            mirror = Mirror(location)
            mirror.join(self._run)
            if progress and (checkpoint := mirror.fetch_newer(self._run, progress)):
                say(f"relight: fetched the checkpoint of step {checkpoint.step} from {self._url}.")
            self._mirror = mirror

    def _send_until_done(self) -> None:
        sent = None
        while not self._done.wait(save_every_s() / _CHECKS_PER_SAVE):
            newest = next((saved.created for saved in list_checkpoints(self._run)[0]), None)
            if newest != sent and self._send():
                sent = newest
        self._send()

    def _send(self) -> bool:
        try:
            self._connect(None)
            assert self._mirror
            self._step, self._problem = self._mirror.send(self._run), None
        except Exception as error:  # Whatever it is, it must not stop training.
            self._failed(error)
        self._note(self._step, self._problem)
        return self._problem is None

    def _failed(self, error: Exception) -> None:
        if self._problem is None:
            say(f"relight: cannot mirror to {self._url}: {reason(error)}. The checkpoints on disk are not affected.")
        self._problem = reason(error)
