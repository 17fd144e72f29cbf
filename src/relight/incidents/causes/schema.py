"""What a row of the catalogue holds."""

import enum
import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from relight.incidents.causes.phrases import Phrase, normalize, phrases_of

# The reach of `near` and of `unless`, in letters and digits before and after the match.
_NEAR = (2500, 600)
_UNLESS = (200, 60)

# For `raised_in`. Training frameworks are often run from a clone, and not installed.
IN_LIBRARY = (
    r"-packages[/\\]|unsloth_compiled_cache|transformers_modules|(?:^|[/\\])(?:transformers|trl|peft|diffusers|"
    r"deepspeed|llamafactory|axolotl|swift|verl|megatron|nemo|torchtitan|torchtune|nnunetv2|ultralytics|detectron2|"
    r"mm(?:cv|engine|det|det3d|seg|pose|action|pretrain|rotate|yolo)|unsloth|openrlhf|xtuner|lerobot|litgpt|fairseq|"
    r"llmtuner|espnet2|speechbrain|timm|vllm|sglang|colossalai)[/\\](?!examples|scripts|recipes?|tools|projects)"
)
# These frames only pass a call on, so the one before them made it.
_RELAYS = (
    r"accelerate[/\\](?:utils[/\\]operations|hooks)|fire[/\\]core|"
    r"torch[/\\](?:nn[/\\](?:modules[/\\](?:module|container)|parallel)|utils[/\\]_contextlib|amp[/\\]|"
    r"_dynamo[/\\]eval_frame)|"
    r"[/\\](?:dataclasses|contextlib|functools|typing|abc)\.py|^<(?:frozen|string)"
)
# For `line`: how a shell begins a complaint. What it says of its own start-up files ends no job.
SHELL = r"(?<!\S)(?!\S*(?:bashrc|zshrc|profile))(?:\S*\b(?:ba|z|da)?sh(?:: \d+)?|\S+: ?line \d+): "


class Confidence(enum.Enum):
    """How surely a pattern shows its cause."""

    SURE = enum.auto()  # the message has this one meaning
    LIKELY = enum.auto()  # it usually means this
    WEAK = enum.auto()  # it follows from many failures, so it counts only when the log shows nothing else


@dataclass(frozen=True)
class Pattern:
    """Messages that show a cause, and the conditions under which they count."""

    confidence: Confidence
    templates: tuple[str, ...]  # see `phrases_of`
    line: str = ""  # a regular expression that the line must match too, where signs or word boundaries matter
    near: str = ""  # "a|b": one of these must stand in the traceback above, or just below
    unless: str = ""  # "a|b": none of these may stand right beside it
    raised: bool = False  # programs also catch and print it, so it counts fully only as an exception
    raised_in: str = ""  # a regular expression for the file of the innermost frame
    in_warnings: bool = False  # it counts in a warning too
    overrules: bool = False  # in this setting the message is only a symptom, so what else it matches does not count
    note: str = ""  # what it means, or why it is a guess
    advice: str = ""  # a step for these messages alone, which goes before those of the cause

    @functools.cached_property
    def phrases(self) -> list[Phrase]:
        return [phrase for template in self.templates for phrase in phrases_of(template)]

    def fits(self, match: re.Match[bytes], line: str, files: Sequence[str]) -> bool:
        """Return whether a match meets the conditions. It begins on `line`, below a traceback through `files`."""
        return (
            (not self.line or re.search(self.line, line, re.MULTILINE) is not None)
            and (not self.raised_in or re.search(self.raised_in, innermost(files)) is not None)
            and (not self.near or _beside(match, self.near, *_NEAR))
            and not (self.unless and _beside(match, self.unless, *_UNLESS))
        )


def innermost(files: Sequence[str]) -> str:
    """Return the last of a traceback's files that did more than pass a call on."""
    return next((file for file in reversed(files) if not re.search(_RELAYS, file)), "")


def _beside(match: re.Match[bytes], words: str, before: int, after: int) -> bool:
    around = match.string[max(0, match.start() - before) : match.end() + after]
    return any(normalize(word) in around for word in words.split("|"))


def _pattern(confidence: Confidence, *templates: str, **conditions: Any) -> Pattern:
    return Pattern(confidence, templates, **conditions)


# The rows write their patterns as sure("template", ..., near="...").
sure = functools.partial(_pattern, Confidence.SURE)
likely = functools.partial(_pattern, Confidence.LIKELY)
weak = functools.partial(_pattern, Confidence.WEAK)


@dataclass(frozen=True, kw_only=True)
class Cause:
    """One kind of failure: how to recognise it, what to advise, and how relight treats it."""

    name: str
    title: str
    patterns: tuple[Pattern, ...] = ()
    advice: tuple[str, ...] = ()
    follows: tuple[str, ...] = ()  # causes that explain this one, wherever in the log they stand
    secondary: bool = False  # any earlier failure can bring it about
    bystander: bool = False  # the rank that prints it is not the one at fault
    asynchronous: bool = False  # on a GPU it surfaces at a later call than the one that failed
    unlocated: bool = False  # the device names neither the op nor the value, so the batch may be at fault
    retryable: bool = False  # it comes from the machine or the network, so a restart may get past it
    from_peer: bool = False  # in a protected run it only follows from what another rank did
    out_of_memory: bool = False

    def advice_for(self, matched: Iterable[Pattern]) -> list[str]:
        """Return the next steps: first those of the patterns that matched, in the order of the row."""
        specific = {pattern.advice for pattern in matched if pattern.advice}
        return [*dict.fromkeys(pattern.advice for pattern in self.patterns if pattern.advice in specific), *self.advice]
