"""The server, the region and the credentials, found as the AWS command line finds them.

obstore reads no profiles, and asks the instance metadata service even where AWS_EC2_METADATA_DISABLED forbids it. So
botocore does the finding, and obstore is always told the result.
"""

import os
from dataclasses import dataclass
from typing import Any

import botocore.exceptions
import botocore.session

from relight.util.errors import CommandError, reason

_DEFAULT_ATTEMPTS = 10
_REQUESTER_PAYS = ("requester", "true", "1", "yes", "y", "on")


@dataclass(frozen=True, kw_only=True)
class S3Settings:
    """How to reach the server and sign in, for both clients."""

    session: Any
    credentials: Any  # botocore's, which renew themselves; None for a public bucket
    endpoint: str | None
    region: str
    is_virtual_hosted: bool
    certificates: str | None
    attempts: int
    requester_pays: bool

    @property
    def server(self) -> str:
        return self.endpoint.rpartition("@")[2] if self.endpoint else f"Amazon S3 in {self.region}"

    @property
    def credentials_named(self) -> str:
        if self.credentials.method == "env":
            return "the credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        return f"the credentials of profile {self.session.profile or 'default'} ({self.credentials.method})"


def find_settings() -> S3Settings:
    """Read the AWS variables and profiles."""
    session = botocore.session.Session()
    try:
        profile = session.get_scoped_config()
        service = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
        named = map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
        # Some providers' guides put it under `s3 =` or `s3api =` in the profile, where only a plugin of the CLI looks.
        sections = [
            each for each in (service, profile.get("s3"), profile.get("s3api"), profile) if isinstance(each, dict)
        ]
        endpoint = next(filter(None, [*named, *(section.get("endpoint_url") for section in sections)]), None)
        if endpoint and not endpoint.lower().startswith(("http://", "https://")):
            raise CommandError(f"the S3 endpoint {endpoint!r} must begin with https:// or http://")
        return S3Settings(
            session=session,
            credentials=None if os.environ.get("AWS_SKIP_SIGNATURE") == "true" else session.get_credentials(),
            endpoint=endpoint and endpoint.rstrip("/"),
            region=os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1",
            is_virtual_hosted=(session.get_config_variable("s3") or {}).get("addressing_style") == "virtual",
            certificates=session.get_config_variable("ca_bundle"),
            attempts=max(1, session.get_config_variable("max_attempts") or _DEFAULT_ATTEMPTS),
            requester_pays=os.environ.get("AWS_REQUEST_PAYER", "").lower() in _REQUESTER_PAYS,
        )
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, OSError, ValueError) as error:
        raise CommandError(f"cannot read the AWS settings: {reason(error)}") from error
