"""A parsed log: its lines, its exceptions and its signs of progress."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable

from relight.diagnose.logs.lines import Excerpt, Line, lines_of
from relight.diagnose.logs.tracebacks import ParsedException, tracebacks_in
from relight.incidents.causes.phrases import normalize

_PROGRESS = r"(?i)loss\w{0,20}\W{1,6}\d|\b(?:step|iter|iteration|epoch|batch)\W{1,3}\d|\d ?(?:it/s|s/it)"
_NO_PROGRESS = r"(?i)\bnan\b|error|fail|srun|slurm"
# What a shell, a launcher or a scheduler prints is no part of the exception above it.
_FROM_OUTSIDE = r"slurmstepd|srun:|PBS:|elastic|exitcode|core dumped|Aborted|Killed|Terminated|Segmentation"
_MIN_PROGRESS_LINES = 3  # One or two may just have been buffered
_MESSAGE_LINES = 6
_WARNING_LINES = 10
_WARN_CALL = r"\s*(?:warnings\.)?warn\(|\s*queued_call\(\)"
_FINISHED = (
    r"(?i)\b(?:training|run|job) (?:is |has |was )?(?:complete|finished|done|succeeded)|finished training|"
    r"train_runtime|Trainer.fit. stopped|\d epochs completed|exits successfully"
)


class Log:
    """Holds the lines of a log, and maps matches in their `normalized` text back to lines and columns."""

    def __init__(self, excerpts: Iterable[Excerpt]) -> None:
        self.lines = lines_of(excerpts)
        pieces = [normalize(line.body) for line in self.lines]
        self.normalized = b"".join(pieces)
        self._starts = [0, *itertools.accumulate(map(len, pieces))]
        tracebacks = tracebacks_in(self.lines)
        self.raised, self.code = tracebacks.raised, tracebacks.code
        self._in_traceback = tracebacks.code | tracebacks.frames
        self._named = {raised.index: raised for raised in self.raised if raised.named}
        self._progress: dict[int | None, list[int]] = defaultdict(list)
        for index, line in enumerate(self.lines):
            if self.shows_progress(index):
                self._progress[line.rank].append(index)
        finishes = (index for index, line in enumerate(self.lines) if re.search(_FINISHED, line.text))
        self._last_finish = max((index for index in finishes if index not in self.code), default=-1)

    def index_at(self, offset: int) -> int:
        """Return the index of the line that holds this offset of `normalized`."""
        return bisect.bisect_right(self._starts, offset) - 1

    def column_at(self, offset: int) -> int:
        """Return where this offset of `normalized` stands in the text of its line."""
        index = self.index_at(offset)
        line = self.lines[index]
        letters = itertools.islice(re.finditer("[A-Za-z0-9]", line.body), offset - self._starts[index], None)
        return len(line.text) - len(line.body) + next(letters).start()

    def text_of(self, match: re.Match[bytes]) -> str:
        """Return the line that holds a match in `normalized`, unwrapped: once with its prefix, and once without."""
        first, *wrapped = self.lines[self.index_at(match.start()) : self.index_at(match.end() - 1) + 1]
        rest = "".join(line.body for line in wrapped)
        return f"{first.text}{rest}\n{first.body}{rest}"

    def raised_at(self, index: int) -> ParsedException | None:
        """Return the exception whose message may include this line."""
        for above in range(index, max(-1, index - _MESSAGE_LINES), -1):
            line = self.lines[above]
            if line.rank not in (None, self.lines[index].rank):
                continue
            if above in self._named or above in self._in_traceback or re.search(_FROM_OUTSIDE, line.text):
                return self._named.get(above)
        return None

    def message_of(self, raised: ParsedException) -> str:
        """Return "TypeName: message". A message that ends in a colon or a symbol goes on in the next lines."""
        first = self.lines[raised.index].body
        below = range(raised.index + 1, min(raised.index + _MESSAGE_LINES, len(self.lines)))
        rest = [self.lines[index].body for index in below if self.raised_at(index) is raised]
        return " ".join([first, *rest]) if first.rstrip().endswith((":", "❌")) else first

    def source_of(self, raised: ParsedException) -> str:
        """Return the code that raised an exception. Where pasting has lost frames or indents, it is the line above."""
        if raised.frames and raised.frames[-1].source:
            return raised.frames[-1].source
        above = (line.body.strip(" ^~") for line in reversed(self.around(raised.index, 2, -1)))
        return next(filter(None, above), "")

    def goes_on_after(self, index: int) -> bool:
        """Return whether the rank that printed this line made progress later."""
        rank = self.lines[index].rank
        progress = self._progress.values() if rank is None else [self._progress[rank]]
        return sum(len(indices) - bisect.bisect_right(indices, index) for indices in progress) >= _MIN_PROGRESS_LINES

    def shows_progress(self, index: int) -> bool:
        """Return whether this line reports a step of training."""
        text = self.lines[index].text.replace("| ERROR ", "")  # loguru's level for all of standard error
        return index not in self.code and bool(re.search(_PROGRESS, text)) and not re.search(_NO_PROGRESS, text)

    def finishes_after(self, index: int) -> bool:
        """Return whether a later line says that training has come to its end."""
        return self._last_finish > index

    def continues_warning(self, index: int) -> bool:
        """Return whether this line is a later one of a Python warning, which ends with the call that issued it."""
        for above in range(index - 1, max(-1, index - _WARNING_LINES), -1):
            body = self.lines[above].body
            if above in self._named or above in self._in_traceback:
                break
            if re.search(r":\d+: \w*Warning:", body):
                below = itertools.takewhile(
                    lambda line: not re.search("Warning:|Traceback", line.body), self.around(index, 0, _WARNING_LINES)
                )
                return index not in self._named and any(re.match(_WARN_CALL, line.body) for line in below)
        return False

    def around(self, index: int, before: int, after: int) -> list[Line]:
        return self.lines[max(0, index - before) : index + after + 1]
