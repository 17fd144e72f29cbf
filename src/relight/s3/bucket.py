"""Lists, reads and writes the objects of a bucket.

obstore moves the data, since botocore takes several times as long for small files. botocore does what obstore
cannot: it reads profiles, finds a bucket's region, tells the sizes of an object's parts, and handles odd keys.
"""

import dataclasses
import functools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, NamedTuple

import botocore
import botocore.config
import botocore.exceptions
from obstore.exceptions import BaseError
from obstore.store import S3Store

from relight.s3.failures import ObjectChanged, WrongRegion, explain_failure
from relight.s3.location import Location, S3Object, is_directory_bucket, is_plain_key
from relight.s3.settings import S3Settings, find_settings
from relight.util.errors import CommandError, reason

_ERRORS = (BaseError, OSError, botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError)
_CHUNK_BYTES = 1 << 20
_MIN_PART_BYTES = 16 << 20
_MAX_PARTS = 9000  # S3 allows 10,000.
_PARTS_AT_ONCE = 4
_NO_SUCH_PART = (400, 416, 501)  # The last is from a server that tells of no parts at all.
_READ_TIMEOUT = timedelta(seconds=30)
_CREDENTIALS_LIFETIME = timedelta(minutes=10)  # botocore renews its own 15 minutes before they end.


class UploadPart(NamedTuple):
    """What the server says of an object, or of one part of it."""

    size: int
    has_md5: bool  # The ETag of an object that is encrypted with KMS or a customer's key is no checksum.


class Bucket:
    """A connection to the bucket of a location. Its methods raise only CommandError."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._client_lock = threading.Lock()
        self._connect(find_settings())

    def _connect(self, settings: S3Settings) -> None:
        self._settings = settings
        self._cached_client = functools.cache(lambda: _client_for(settings))  # Seldom needed, and slow to make.
        self._request = {"Bucket": self.location.bucket} | (
            {"RequestPayer": "requester"} if settings.requester_pays else {}
        )
        try:
            self._store = _store_for(self.location.bucket, settings)
        except (*_ERRORS, ValueError) as error:
            raise CommandError(f"cannot use the AWS settings: {reason(error)}") from error

    def _region(self) -> str | None:
        """Ask for the bucket's region, which the server names also in a refusal."""
        with self._explained():
            try:
                answer = self._client().head_bucket(Bucket=self.location.bucket)
            except botocore.exceptions.ClientError as error:
                answer = error.response
        region: str | None = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
        return region

    def _list(self, prefix: str) -> list[S3Object]:
        with self._explained():
            try:
                return [_s3_object(meta) for page in self._store.list(prefix or None, chunk_size=1000) for meta in page]
            except BaseError as error:
                if "InvalidPath" not in f"{type(error).__name__} {error}":
                    raise
            # One key with `..`, `//` or a control character ends obstore's whole listing.
            paginator = self._client().get_paginator("list_objects_v2")
            pages = paginator.paginate(**self._request, Prefix=prefix and f"{prefix}/")
            return [
                S3Object(row["Key"], row["Size"], row.get("ETag", "").strip('"'), int(row["LastModified"].timestamp()))
                for page in pages
                for row in page.get("Contents", ())
            ]

    def list(self, prefix: str) -> list[S3Object]:
        """Return the objects under `prefix/`. Call this first: it follows a bucket that is in another region."""
        try:
            return self._list(prefix)
        except WrongRegion:
            if not (region := self._region()):
                raise
        self._connect(dataclasses.replace(self._settings, region=region))
        return self._list(prefix)

    def find(self, key: str) -> S3Object | None:
        with suppress(ObjectChanged), self._explained():
            return _s3_object(self._store.head(key))
        return None

    def read(self, wanted: S3Object, start: int, end: int) -> Iterator[memoryview]:
        """Yield a range of the version that was listed. Raises ObjectChanged if that version is gone."""
        with self._explained():
            yield from (memoryview(chunk) for chunk in self._chunks(wanted, start, end))

    def part(self, key: str, number: int | None) -> UploadPart | None:
        """Describe one part of an object, or with None the whole. Returns None if no part has that number."""
        with self._explained():
            which = {"PartNumber": number} if number else {}
            try:
                head = self._client().head_object(**self._request, Key=key, **which)
            except botocore.exceptions.ClientError as error:
                if number and error.response["ResponseMetadata"]["HTTPStatusCode"] in _NO_SUCH_PART:
                    return None
                raise
        is_encrypted = head.get("ServerSideEncryption", "").startswith("aws:kms") or "SSECustomerAlgorithm" in head
        return UploadPart(head["ContentLength"], has_md5=not is_encrypted)

    def write(self, key: str, content: bytes | Path) -> None:
        with self._explained():
            size = content.stat().st_size if isinstance(content, Path) else len(content)
            part_bytes = max(_MIN_PART_BYTES, size // _MAX_PARTS)
            self._store.put(key, content, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)

    def delete(self, keys: Iterable[str]) -> None:
        with self._explained():
            for key in keys:  # One by one: not every server has the call for many.
                self._store.delete(key)

    def abort_uploads(self, prefix: str) -> None:
        """Drop the parts of unfinished uploads under `prefix/`, which are billed and show in no listing of objects."""
        with self._explained():
            # Of the whole bucket, since MinIO takes a prefix here only for a whole key.
            for page in self._client().get_paginator("list_multipart_uploads").paginate(**self._request):
                for upload in page.get("Uploads", ()):
                    if upload["Key"].startswith(f"{prefix}/"):
                        self._client().abort_multipart_upload(
                            **self._request, Key=upload["Key"], UploadId=upload["UploadId"]
                        )

    def _chunks(self, wanted: S3Object, start: int, end: int) -> Iterable[Any]:
        etag = wanted.etag and f'"{wanted.etag}"'
        if is_plain_key(wanted.key):
            options: Any = {"range": (start, end)} if (start, end) != (0, wanted.size) else {}
            options |= {"if_match": etag} if etag else {}
            return self._store.get(wanted.key, options=options).stream(_CHUNK_BYTES)
        conditions = {"Range": f"bytes={start}-{end - 1}"} if end else {}
        conditions |= {"IfMatch": etag} if etag else {}
        body = self._client().get_object(**self._request, Key=wanted.key, **conditions)["Body"]
        return iter(functools.partial(body.read, _CHUNK_BYTES), b"")

    def _client(self) -> Any:
        with self._client_lock:  # A botocore session is not thread-safe, though its clients are.
            return self._cached_client()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _ERRORS as error:
            raise explain_failure(error, self.location, self._settings) from error


def _client_for(settings: S3Settings) -> Any:
    config = botocore.config.Config(signature_version=None if settings.credentials else botocore.UNSIGNED)
    return settings.session.create_client("s3", settings.region, endpoint_url=settings.endpoint, config=config)


def store_config(bucket: str, settings: S3Settings) -> Any:
    """Return obstore's settings for a bucket."""
    config: Any = {"region": settings.region, "skip_signature": settings.credentials is None}
    config |= {"virtual_hosted_style_request": settings.is_virtual_hosted, "disable_bulk_delete": True}
    if is_directory_bucket(bucket) and not settings.endpoint:  # obstore would ask Amazon for its session in any case.
        config["s3_express"] = True
    if settings.endpoint:
        endpoint = settings.endpoint.replace("://", f"://{bucket}.", settings.is_virtual_hosted)
        config |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
    return config


def _store_for(bucket: str, settings: S3Settings) -> S3Store:
    def credentials() -> Any:
        now = settings.credentials.get_frozen_credentials()
        until = datetime.now(timezone.utc) + _CREDENTIALS_LIFETIME
        fields = {"access_key_id": now.access_key, "secret_access_key": now.secret_key, "token": now.token}
        return fields | {"expires_at": until}

    # The default of 30 s for a whole request would cut off a slow line. Here only silence ends a request.
    client: Any = {"allow_http": True, "timeout": timedelta(hours=1), "read_timeout": _READ_TIMEOUT}
    if settings.certificates:
        client["root_certificate"] = Path(settings.certificates).read_bytes()
    if settings.credentials:
        credentials()  # An expired login is then reported in botocore's own words.
    return S3Store(
        bucket,
        config=store_config(bucket, settings),
        client_options=client,
        retry_config={
            "max_retries": settings.attempts - 1,
            "retry_timeout": 2 * _READ_TIMEOUT,
            "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=5), "base": 2},
        },
        credential_provider=credentials if settings.credentials else None,
    )


def _s3_object(meta: Any) -> S3Object:
    return S3Object(
        meta["path"], meta["size"], (meta["e_tag"] or "").strip('"'), int(meta["last_modified"].timestamp())
    )
