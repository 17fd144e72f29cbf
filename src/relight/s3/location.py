"""An `s3://bucket/prefix` address, and the objects under it."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from relight.util.errors import CommandError
from relight.util.secrets import without_secrets


class S3Object(NamedTuple):
    """One version of an object, as a listing describes it."""

    key: str
    size: int
    etag: str  # without its quotes; empty if the server gives none
    modified: int  # Unix time


@dataclass(frozen=True)
class Location:
    """A bucket and a prefix in it."""

    bucket: str
    prefix: str  # with no slash at either end

    @classmethod
    def parse(cls, url: str) -> "Location":
        """Parse a URL. Also checks that the s3 extra is installed, so that a job does not queue only to fail."""
        found = re.fullmatch(r"(?is)s3://([a-z0-9][\w.-]*)(?:/(.*))?", url, re.ASCII)
        if not found:
            raise CommandError(
                f"{without_secrets([url])[0]!r} is not of the form s3://bucket/prefix. "
                "Another server than Amazon's is named by AWS_ENDPOINT_URL."
            )
        prefix = (found[2] or "").strip("/")
        if prefix and not is_plain_key(prefix):
            raise CommandError(f"the prefix {prefix!r} has a control character, or a part that is empty, `.` or `..`")
        if missing := [name for name in ("obstore", "botocore") if not importlib.util.find_spec(name)]:
            raise CommandError(f"S3 needs relight's s3 extra. Install what it holds: pip install {' '.join(missing)}")
        return cls(found[1], prefix)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    @property
    def default_folder(self) -> Path:
        return Path(self.prefix.rpartition("/")[2] or self.bucket)

    def key(self, name: str) -> str:
        return f"{self.prefix}/{name}" if self.prefix else name


def is_plain_key(key: str) -> bool:
    """Return whether obstore can name the key."""
    return not re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", key) and not {"", ".", ".."} & set(key.split("/"))


def is_directory_bucket(bucket: str) -> bool:
    """Return whether the bucket is one of S3 Express, which has its own servers and login, and random ETags."""
    return bucket.endswith(("--x-s3", "--xa-s3"))
