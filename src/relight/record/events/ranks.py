"""The state of an attempt with several ranks: how each rank ended, and which failure came first."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from relight.incidents.incident import Incident, Outcome
from relight.util.process import ProcessId

_MAX_RANKS_NAMED = 4
UNEVEN_ADVICE = (
    "Give every rank the same number of batches: DistributedSampler does, while an iterable dataset, a filter or a "
    "`break` may not. Or wrap the loop in `with model.join():`."
)


@dataclass(kw_only=True)
class RankState:
    """What the events say about one rank."""

    joined: bool = False
    writer: ProcessId | None = None
    outcome: Outcome | None = None
    exit_code: int | None = None  # once its agent has seen it exit
    steps: int | None = None
    batch: int | None = None  # the number of the batch that it ended on


@dataclass(kw_only=True)
class AttemptState:
    """Collects the ends of the ranks, and works out the outcome and the root cause from them."""

    launch: str
    attempt: int
    size: int
    supervised: bool  # `relight run --nproc` started it, and will record its end
    port: int | None = None
    ranks: defaultdict[int, RankState] = field(default_factory=lambda: defaultdict(RankState))
    secondary_failures: list[Incident] = field(default_factory=list)  # failures that only followed from another rank's
    left_early: list[int] = field(default_factory=list)  # ranks that did not finish, in order, unless aborted

    @property
    def outcome(self) -> Outcome | None:
        """The attempt's outcome, or None until every rank has ended."""
        return self.outcome_of_those_seen if len(self.ranks) >= self.size else None

    @property
    def outcome_of_those_seen(self) -> Outcome | None:
        """The outcome of the ranks that have written events. The others may not be protected at all."""
        outcomes = {rank.outcome for rank in self.ranks.values()}
        if not outcomes or None in outcomes:
            return None
        if outcomes == {"finished"}:
            return "finished"
        return "failed" if self._initiator is None or self._timed_out else self.ranks[self._initiator].outcome

    @property
    def _timed_out(self) -> bool:
        return any(failure.cause == "collective-timeout" for failure in self.secondary_failures)

    @property
    def _initiator(self) -> int | None:
        """The first rank that left early for a reason of its own."""
        return next((rank for rank in self.left_early if not self.failed_secondarily(rank)), None)

    def failed_secondarily(self, rank: int) -> bool:
        return any(failure.rank == rank for failure in self.secondary_failures)

    def inferred_root(self, stall: Incident | None) -> Incident | None:
        """Return the likely root cause of an attempt in which no rank has reported a failure of its own.

        `stall` is a hang that the watchdog warned of at the step where the ranks failed.
        """
        if stall and self.secondary_failures:
            return dataclasses.replace(stall, action="stopped", details=[*stall.details, *self._secondary_lines()])
        if (rank := self._initiator) is not None and not self._timed_out:
            ended = self.ranks[rank]
            summary = f"The script exited with {f'code {ended.exit_code}' if ended.exit_code else 'an error'}."
            incident = Incident(cause="exception", step=ended.steps, rank=rank, summary=summary)
            return incident if ended.outcome == "failed" else None
        return self._root_from_secondary_failures() if self.secondary_failures else None

    def _root_from_secondary_failures(self) -> Incident:
        failures = self.secondary_failures
        first = min(failures, key=lambda failure: failure.cause != "collective-timeout")
        if finished := sorted(number for number, rank in self.ranks.items() if rank.outcome == "finished"):
            steps = self.ranks[finished[0]].steps
            return dataclasses.replace(
                first,
                cause="collective-mismatch",
                rank=_sole(finished),
                summary=f"Rank {finished[0]} ended its script after {steps} steps, while rank {first.rank} still "
                "needed it here.",
                details=["The ranks probably have different numbers of batches."],
                advice=[UNEVEN_ADVICE],
            )
        silent = [rank for rank in range(self.size) if not self.failed_secondarily(rank)]
        incident = dataclasses.replace(first, rank=_sole(silent), details=self._secondary_lines())
        lines = Counter((failure.file, failure.line) for failure in failures)
        if not self._timed_out or silent or len(lines) == 1:
            return incident
        odd = [failure.rank for failure in failures if lines[failure.file, failure.line] == 1]
        return dataclasses.replace(
            incident,
            cause="collective-mismatch",
            certain=False,
            rank=_sole(odd),
            summary="A collective timed out while the ranks waited at different lines.",
            advice=[UNEVEN_ADVICE, "A --hang-timeout below that timeout shows each rank's collective."],
        )

    def _secondary_lines(self) -> list[str]:
        what = {"collective-timeout": "gave up waiting", "peer-died": "lost its connection"}
        return [
            f"Rank {failure.rank} {what.get(failure.cause, 'stopped')}"
            + (f" at {failure.file}:{failure.line}." if failure.file else ".")
            for failure in self.secondary_failures[:_MAX_RANKS_NAMED]
        ]


def _sole(ranks: Sequence[int | None]) -> int | None:
    """Return the rank to blame, if there is only one candidate."""
    return ranks[0] if len(ranks) == 1 else None
