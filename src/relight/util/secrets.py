"""Keeping credentials out of the run folder and out of a bundle: those that are known, and those that look like one."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

REMOVED = "SECRET-REMOVED"

_WORD = r"token|secret|passw(?:or)?d|passphrase|credentials?|jwt|(?:api|access|secret|private|wandb|auth)[-_]?key"
# The last word of the option decides, so that --max-tokens and --tokenizer stay. --eos-token names a piece of text.
_NOT_OF_TEXT = r"(?!.*(?:eos|bos|pad|unk|sep|cls|mask|start|end|special)[-_]token$)"
_OPTION = rf"(?i){_NOT_OF_TEXT}[-+]*(?:[\w.-]*[-_.])?(?:{_WORD})"
_VARIABLE = rf"(?i){_NOT_OF_TEXT}\w*(?:{_WORD})"
# Such a variable may as well be SORT_KEY=timestamp, so its value has to look random too.
_PERHAPS_VARIABLE = r"(?i)\w*_(?:key|key_id|pass|pat|pwd|auth|dsn)|(?:\w*_)?secret_\w*"
_VALUE = (
    r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|AKIA|ASIA|AIza|wandb_v1_)[\w-]{16,}"
    r"|(?<![\w-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*"
    r"|(?<=://)[^/@\s:]*:[^/@\s]+(?=@)"
    r"|(?:(?<=[?&]X-Amz-Signature=)|(?<=[?&]X-Goog-Signature=)|(?<=[?&]Signature=)|(?<=[?&]sig=))[\w%+/=~-]+"
)
_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
_AUTHORIZATION = r"""(?i)(\bauthorization\W{1,6}(?:bearer|basic|token) +|\bbearer +(?=\S{16}))[\w.~+/=-]+"""
# `name = value`, `"name": "value"` or `--name value`. The name is matched in full afterwards.
_ASSIGNMENT = (
    rf"""(?i)(?<![\w.-])(?P<name>[\w.-]{{0,80}}?(?:{_WORD}|_key|_key_id))"""
    r"""(?P<between>\\?["']?[ \t]*[:=][ \t]*|["']?,?[ ]+)"""
    r"""(?:(?P<quote>\\?["'])(?P<quoted>[^"'\\\n]+)|(?P<bare>[^\s"'\\,;&(){}<>\[\]]+))"""
)
# A shorter value, such as "true" or "1234", would be found in text that has nothing to do with it.
_SHORTEST_KNOWN = 8
_NO_SECRET = r"(?i)none|null|true|false|-?[\d.]{1,7}|--.*"


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """Return a command's arguments with every credential replaced."""
    known = known_secrets(arguments)
    return [
        argument.removesuffix(value) + REMOVED if value is not None else _without_values(argument, known)
        for argument, value in _with_secret_values(arguments)
    ]


def known_secrets(arguments: Sequence[str] = (), variables: Mapping[str, str] = os.environ) -> list[str]:
    """Return the values of the arguments and variables that are credentials, the longest first."""
    values = {value for _, value in _with_secret_values(arguments) if value}
    values |= {value for name, value in variables.items() if _is_secret_variable(name, value)}
    values |= {found for text in (*arguments, *variables.values()) for found in re.findall(_VALUE, text)}
    values |= set(re.findall(r"://[^/@\s:]*:([^/@\s]+)@", " ".join((*arguments, *variables.values()))))
    # GOOGLE_APPLICATION_CREDENTIALS and its like name a file, and the name is no secret.
    kept = {text for text in values if len(text) >= _SHORTEST_KNOWN and not (text[0] == "/" and os.path.exists(text))}
    return sorted(kept - {REMOVED}, key=len, reverse=True)


def scrubbed(text: str, known: Collection[str]) -> str:
    """Return a log or a message without the known secrets and whatever looks like one. Errs towards removing."""
    text = re.sub(_PRIVATE_KEY, REMOVED, _without_values(text, known))
    return re.sub(_ASSIGNMENT, _without_assigned, re.sub(_AUTHORIZATION, rf"\1{REMOVED}", text))


def scrubbed_fields(content: Any, known: Collection[str], *, thorough: bool = False) -> Any:
    """Return JSON content without known secrets and tokens. `thorough` also removes all that `scrubbed` would."""
    if isinstance(content, dict):
        return {name: scrubbed_fields(value, known, thorough=thorough) for name, value in content.items()}
    if isinstance(content, list | tuple):
        return [scrubbed_fields(value, known, thorough=thorough) for value in content]
    return (scrubbed if thorough else _without_values)(content, known) if isinstance(content, str) else content


def _with_secret_values(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each argument, and the part of it that its option's name marks as a secret."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, value = argument.partition("=")
        if equals and re.fullmatch(_OPTION, name):
            yield argument, value
        elif before.startswith("-") and re.fullmatch(_OPTION, before) and not argument.startswith("--"):
            yield argument, argument
        else:
            yield argument, None


def _is_secret_variable(name: str, value: str) -> bool:
    looks_random = re.search(r"\d", value) and re.search(r"[A-Za-z]", value)
    return bool(re.fullmatch(_VARIABLE, name) or (looks_random and re.fullmatch(_PERHAPS_VARIABLE, name)))


def _without_values(text: str, known: Collection[str]) -> str:
    for value in known:
        text = text.replace(value, REMOVED)
    return re.sub(_VALUE, REMOVED, text)


def _without_assigned(found: re.Match[str]) -> str:
    name, between, value = found["name"], found["between"], found["quoted"] or found["bare"]
    is_assigned = name.startswith("-") or between.rstrip().endswith((":", "="))
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)  # SecretAccessKey
    is_secret = re.fullmatch(_OPTION, words) or (name.isupper() and _is_secret_variable(name, value))
    if is_assigned and is_secret and not re.fullmatch(_NO_SECRET, value):
        return f"{name}{between}{found['quote'] or ''}{REMOVED}"
    return found[0]
