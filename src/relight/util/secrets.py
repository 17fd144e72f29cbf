"""Keeping credentials out of the run folder and out of a bundle: those that are known, and those that look like one.

The relay loads this file by its path, so it imports only the standard library.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

REMOVED = "SECRET-REMOVED"
NOTIFY_VARIABLE = "RELIGHT_NOTIFY"
_WORD = (
    r"token|secret|passw(?:or)?d|passphrase|credentials?|jwt|secret_key_base"
    r"|(?:api|access|secret|private|wandb|auth|account|subscription)[-_]?key"
)
# The last word of the option decides, so that --max-tokens and --tokenizer stay. --eos-token names a piece of text.
_NOT_OF_TEXT = r"(?!.*(?:eos|bos|pad|unk|sep|cls|mask|start|end|special)[-_]token$)"
_OPTION = rf"(?i){_NOT_OF_TEXT}[-+]*(?:[\w.-]*[-_.])?(?:{_WORD})"
_VARIABLE = rf"(?i){_NOT_OF_TEXT}\w*(?:{_WORD})"
# Such a name may as well be SORT_KEY=timestamp, so its value has to look random too.
_PERHAPS_WORD = r"key|key_id|pass|pat|pwd|auth|dsn"
_PERHAPS_VARIABLE = rf"(?i)\w*_(?:{_PERHAPS_WORD})|(?:\w*_)?secret_\w*"
_PERHAPS_OPTION = rf"(?i)[-+]*(?:[\w.-]*[-_.])?(?:{_PERHAPS_WORD})"
_RANDOM = r"[A-Za-z0-9]{20}|[0-9a-f]{16}|(?=[a-z0-9]*[A-Z])(?=[A-Z0-9]*[a-z])(?=[A-Za-z]*[0-9])[A-Za-z0-9]{12}"
_LONG = r"""(?=[^\s"']*[0-9])[^\s"'\\]{12,}"""
# Each is a credential by its form or its place alone. The group is what has to go.
_FORMS = (
    r"\b((?:hf_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|AKIA|ASIA|AIza|wandb_v1_)[\w-]{16,})",
    r"(?<![\w-])(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)",
    r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z))",
    # URLs
    r"""://([^/@\s:]*:(?![0-9]+/)[^\s"']+|[\w-]{16,})@""",
    r"(?i)[?&](?:[\w-]*[-_])?(?:signature|sig|token|key|apikey|auth|secret|passw(?:or)?d|pwd)=([\w%+/=~.-]+)",
    r"(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks|webhook\.office\.com|api\.telegram\.org)/([\w/:@-]+)",
    rf"""(?:--notify|{NOTIFY_VARIABLE})\W{{1,6}}(\w+://[^\s"']+)""",
    # JSON, where the name stands beside the value or before a list
    rf"""(?i)["'][\w-]*(?:{_WORD})\\?["'], *(?:\\?["']value\\?["']: *)?\\?["']({_LONG})""",
    rf"""(?i)(?:{_WORD})s?\\?["']: *\[((?:\\?["']{_LONG}\\?["'],? *)+)""",
    r"""(?i)\bpwd\\?["']: *\\?["']([^/"'\\][^"'\\]*)""",
    # Headers
    r"""(?i)\bauthorization\W{1,6}(?:(?:bearer|basic|token|apikey) +|(?=[^\s"']{16}))([\w.~+/=:-]+)""",
    r"(?i)\bbearer +([\w.~+/=-]{16,})",
    r"""(?i)\bcookie\\?["']?: *\\?["']?([\w.-]+=[^"'\\\r\n]+)""",
    # Connection strings, and .netrc
    r"""(?i)(?:;\s*|(?<=[0-9]),)(?:pwd|password|accountkey|sharedaccess(?:key|signature))=(\{[^}\n]*\}|[^;\s"'\\]+)""",
    r"""(?i)\b(?:pwd|password|accountkey)=(?!/)(\{[^}\n]*\}|[^;\s"'\\]+);""",
    r"""\b(?:host|user|dbname)=\S+ +password=([^\s"']+)""",
    r"""\b\w+:([^\s"']+)@(?:tcp|unix)\(""",
    r"""\bjdbc:\w+:\w+:\w+/([^\s"'@]+)@""",
    r"\blogin\s+\S+\s+password\s+(\S+)",
)
# `name = value`, `"name": "value"` or `--name value`. The name is matched in full afterwards.
_ASSIGNMENT = (
    rf"""(?i)(?<![\w.-])(?P<name>[\w.-]{{0,80}}?(?:{_WORD}|{_PERHAPS_WORD}))"""
    r"""(?P<between>\\?["']?[ \t]*[:=][ \t]*|["']?,?[ ]+)(?=(?P<quote>\\?["'])?)"""
    r"""(?=(?(quote)(?P=quote)(?P<quoted>(?:(?!(?P=quote))\\?.)+)"""
    r"""|(?P<bare>[^\s"'\\,;&(){}<>\[\]]+)(?P<call>[(\[])?))"""
)
# Text without any of these holds none of the above, which spares most lines of a log the search.
_HINTS = ("key", "token", "secret", "pass", "pwd", "pat", "auth", "cred", "jwt", "dsn", "cookie", "bearer")
_PREFIXES = (
    "@",
    "sig",
    "://",
    "hf_",
    "ghp_",
    "gho_",
    "ghu_",
    "ghs_",
    "ghr_",
    "xox",
    "sk-",
    "akia",
    "asia",
    "aiza",
    "wandb_v1_",
    "eyj",
    "hook",
    "telegram",
)
# A shorter value, such as "true" or "1234", would be found in text that has nothing to do with it.
_SHORTEST_KNOWN = 8
_NO_SECRET = r"(?i)none|null|true|false|-?[\d.]{1,7}|-?\d+\.\d+(?:e[-+]?\d+)?|--.*"


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """Return a command's arguments with every credential replaced."""
    known = known_secrets(arguments)
    return [
        argument.removesuffix(value) + REMOVED if value is not None else scrubbed(argument, known)
        for argument, value in _with_secret_values(arguments)
    ]


def known_secrets(arguments: Sequence[str] = (), variables: Mapping[str, str] = os.environ) -> list[str]:
    """Return the credentials in the arguments and the variables, the longest first."""
    values = {value for _, value in _with_secret_values(arguments) if value}
    values |= {value for name, value in variables.items() if _is_secret_variable(name, value)}
    for text in (*arguments, *variables.values()):
        values |= {text[start:end] for start, end in _spans(text, thorough=False)}
        values |= set(re.findall(r"://[^/@\s:]*:(?![0-9]+/)(\S+)@", text))
    # GOOGLE_APPLICATION_CREDENTIALS and its like name a file, and the name is no secret.
    kept = {text for text in values if len(text) >= _SHORTEST_KNOWN and not (text[0] == "/" and os.path.exists(text))}
    return sorted(kept - {REMOVED}, key=len, reverse=True)


def scrubbed(text: str, known: Collection[str] = (), *, thorough: bool = False) -> str:
    """Return a log or a message without the known secrets and whatever looks like one.

    With `thorough` it errs towards removing, and so also takes the value out of `token = words[0]`.
    """
    for value in known:
        text = text.replace(value, REMOVED)
    kept, position = [], 0
    for start, end in sorted(_spans(text, thorough=thorough)):
        if start >= position:
            kept += [text[position:start], REMOVED]
        position = max(position, end)
    return "".join([*kept, text[position:]])


def scrubbed_fields(content: Any, known: Collection[str], *, thorough: bool = False) -> Any:
    """Return JSON content with every string `scrubbed`."""
    if isinstance(content, dict):
        return {name: scrubbed_fields(value, known, thorough=thorough) for name, value in content.items()}
    if isinstance(content, list | tuple):
        return [scrubbed_fields(value, known, thorough=thorough) for value in content]
    return scrubbed(content, known, thorough=thorough) if isinstance(content, str) else content


def _spans(text: str, *, thorough: bool) -> Iterator[tuple[int, int]]:
    """Yield where each credential lies in the text. They may overlap."""
    lower = text.lower()
    if not any(hint in lower for hint in (*_HINTS, *_PREFIXES)):
        return
    yield from (found.span(1) for form in _FORMS for found in re.finditer(form, text))
    for found in re.finditer(_ASSIGNMENT, text):
        if _assigns_secret(found, thorough):
            yield found.span("quoted" if found["quote"] else "bare")


def _assigns_secret(found: re.Match[str], thorough: bool) -> bool:
    name, value = found["name"], found["quoted"] or found["bare"]
    if not (name.startswith("-") or found["between"].rstrip().endswith((":", "="))) or re.fullmatch(_NO_SECRET, value):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)  # SecretAccessKey
    if not (re.fullmatch(_OPTION, words) or (name.isupper() and _is_secret_variable(name, value))):
        return _is_perhaps_secret(words, value)
    # A traceback has `token = sample(logits)`, and a language model's log has `"token": "the"`.
    is_password = found["quote"] and not name.lower().endswith("token")
    is_long = len(value) >= _SHORTEST_KNOWN and not found["call"] and " " not in value
    return thorough or bool(is_password or (is_long and (found["quote"] or name.isupper() or re.search(r"\d", value))))


def _with_secret_values(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each argument, and the part of it that its option's name marks as a secret."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, value = argument.partition("=")
        if equals and _is_secret_option(name, value):
            yield argument, value
        elif before.startswith("-") and _is_secret_option(before, argument) and not argument.startswith("--"):
            yield argument, argument
        else:
            yield argument, None


def _is_secret_option(name: str, value: str) -> bool:
    return (
        bool(re.fullmatch(_OPTION, name)) or _is_perhaps_secret(name, value) or (name == "--notify" and "://" in value)
    )


def _is_perhaps_secret(name: str, value: str) -> bool:
    return bool(re.fullmatch(_PERHAPS_OPTION, name) and re.search(_RANDOM, value)) and not value.startswith(("/", "."))


def _is_secret_variable(name: str, value: str) -> bool:
    looks_random = re.search(r"\d", value) and re.search(r"[A-Za-z]", value)
    is_named = name == NOTIFY_VARIABLE or re.fullmatch(_VARIABLE, name)
    return bool(is_named or (looks_random and re.fullmatch(_PERHAPS_VARIABLE, name)))
