"""Turns an S3 client's error, which is a page of nested structures, into one sentence."""

import re

from obstore.exceptions import PreconditionError

from relight.s3.location import Location
from relight.s3.settings import S3Settings
from relight.util.errors import CommandError
from relight.util.secrets import known_secrets, scrubbed

_CHANGED = ("NoSuchKey", "PreconditionFailed", "404")
_REFUSED = r"\b40[13] (?:Forbidden|Unauthorized)|AccessDenied|\(40[13]\)"
_UNREACHABLE = (
    r"error sending request|error decoding response body|response body error|onnection|timed? ?out|dns error"
    r"|Could not connect|\b50[0234]\b"
)
_OVERLOADED = r"SlowDown(Read)?|ServiceUnavailable|InternalError|XMinioServerNotInitialized|50[0234]"
_MAX_QUOTED_CHARACTERS = 300


class ObjectChanged(CommandError):
    """The object was replaced or deleted after it was listed."""


class Unreadable(CommandError):
    """The server refuses this one request, and may well grant others. `why` says so of one object."""

    def __init__(self, message: str, why: str) -> None:
        super().__init__(message)
        self.why = why


class WrongRegion(CommandError):
    """The bucket is in another region than the settings name."""


class Unreachable(CommandError):
    """The server is down or overloaded, which may pass."""


def explain_failure(error: Exception, location: Location, settings: S3Settings) -> CommandError:
    """Return the error to show. The text has to be read, since obstore has no field for the server's code."""
    text, server = str(error), settings.server
    code = re.search(r"<Code>(\w+)</Code>|An error occurred \((\w+)\)", text)
    code_name = (code[1] or code[2]) if code else None
    if code_name == "NoSuchBucket":
        return CommandError(f"there is no bucket {location.bucket} on {server}")
    if code_name in _CHANGED or isinstance(error, FileNotFoundError | PreconditionError):
        return ObjectChanged("it changed on the server meanwhile")
    if code_name == "InvalidObjectState":
        message = f"{location} has archived objects, which have to be restored before they can be read"
        return Unreadable(message, "it is archived, and has to be restored first")
    if code_name == "RequestTimeTooSkewed":
        return CommandError(f"{server} refuses this machine because its clock is wrong")
    if re.search(r"PermanentRedirect|AuthorizationHeaderMalformed|IllegalLocation|redirect without LOCATION", text):
        return WrongRegion(f"the bucket {location.bucket} is not in {settings.region}: set AWS_REGION to its region")
    if code_name in ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "InvalidTokenId"):
        return CommandError(f"{server} does not accept {settings.credentials_named}: {code_name}")
    if re.search(_REFUSED, text):
        if settings.credentials is None:
            how = "without credentials, and none were found. "
            how += "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        else:
            how = f"with {settings.credentials_named}"
        return Unreadable(f"{server} denies access to {location} {how}", f"access to it is denied {how}")
    if re.search(r"(?i)certificate", text):
        return CommandError(f"the certificate of {server} is not trusted. AWS_CA_BUNDLE names a file of trusted ones.")
    if re.fullmatch(_OVERLOADED, code_name) if code_name else re.search(_UNREACHABLE, text):
        detail = re.search(r"(?i)connection (refused|reset)|timed out|dns error|\b50\d [A-Z][\w ]+", text)
        return Unreachable(f"cannot reach {server}: {detail[0].lower() if detail else 'the connection broke'}")
    said = re.search(r"<Message>(.*?)</Message>", text)
    quote = f"{code_name}: {said[1]}" if said else text.strip().partition("\n")[0]
    return CommandError(f"{server} failed on {location}: {scrubbed(quote, known_secrets())[:_MAX_QUOTED_CHARACTERS]}")
