"""Advice that holds only for some runs, and the selection of what holds for this one."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_OPTIONS = {"skip": "on_bad_batch", "warn": "on_bad_batch", "rollback": "on_divergence"}


class Need(enum.Enum):
    """What must be true of a run for a piece of advice to help."""

    REPLAY = enum.auto()  # `relight replay` accepts the run
    POLICY = enum.auto()  # the user can choose a policy; `{skip}`, `{warn}` and `{rollback}` in the text stand for how
    NO_RELIGHT = enum.auto()  # the run was not protected, and only its log is known


class Advice(str):
    """A next step that has a condition. Advice without one is a plain string."""

    need: Need

    @classmethod
    def when(cls, need: Need, text: str) -> "Advice":
        advice = cls(text)
        advice.need = need
        return advice


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """The facts about a protected run that decide which advice applies."""

    can_replay: bool
    policy_command: Callable[[str, str], str] | None  # how the user would set an option to a policy

    def select(self, advice: Sequence[str]) -> list[str]:
        """Return the advice that applies, as plain text."""
        selected = []
        for text in advice:
            need = text.need if isinstance(text, Advice) else None
            if need is Need.POLICY and self.policy_command:
                selected.append(
                    text.format(**{policy: self.policy_command(option, policy) for policy, option in _OPTIONS.items()})
                )
            elif need is None or (need is Need.REPLAY and self.can_replay):
                selected.append(str(text))
        return selected
