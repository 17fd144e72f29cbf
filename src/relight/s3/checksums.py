"""Checks a file against its object's ETag: the MD5 of the content, or of its parts' MD5s with `-` and their count."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from relight.s3.bucket import Bucket
from relight.s3.location import S3Object, is_directory_bucket

_CHUNK_BYTES = 1 << 20


def matches(bucket: Bucket, file: Path, wanted: S3Object, *, verify: bool) -> bool | None:
    """Return whether the file holds the object, or None if the size is right and no checksum could be compared."""
    if file.stat().st_size != wanted.size:
        return False
    form = re.fullmatch(r"([0-9a-f]{32})(?:-([1-9][0-9]{0,4}))?", wanted.etag.lower())
    if not form or not verify or is_directory_bucket(bucket.location.bucket):
        return None
    if form[2]:
        return _matches_parts(bucket, file, wanted, form[1], int(form[2]))
    if b"".join(_md5s(file, [wanted.size])).hex() == form[1]:
        return True
    whole = bucket.part(wanted.key, None)
    return False if whole and whole.has_md5 else None


def _matches_parts(bucket: Bucket, file: Path, wanted: S3Object, digest: str, count: int) -> bool | None:
    first = bucket.part(wanted.key, 1)
    # Not every server tells a part's size, and the parts' numbers may have gaps.
    if not first or not first.has_md5 or (count > 1 and first.size == wanted.size):
        return None
    if _md5_of_parts(file, [first.size] * (count - 1) + [wanted.size]) == digest:
        return True
    # The parts may differ in size.
    sizes = [part.size for number in range(1, count + 1) if (part := bucket.part(wanted.key, number))]
    return _md5_of_parts(file, sizes) == digest if sum(sizes) == wanted.size else None


def _md5_of_parts(file: Path, sizes: Iterable[int]) -> str:
    return hashlib.md5(b"".join(_md5s(file, sizes)), usedforsecurity=False).hexdigest()


def _md5s(file: Path, sizes: Iterable[int]) -> Iterator[bytes]:
    """Yield the MD5 of each consecutive part of the file."""
    with file.open("rb") as content:
        for left in sizes:
            digest = hashlib.md5(usedforsecurity=False)
            while chunk := content.read(min(left, _CHUNK_BYTES)):
                digest.update(chunk)
                left -= len(chunk)
            yield digest.digest()
