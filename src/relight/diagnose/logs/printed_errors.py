"""Finding failures that are no Python exception: those of shells, launchers, compilers, native code and loggers."""

import re
from typing import NamedTuple

from relight.diagnose.logs.log import Log

_LAUNCHER_GAVE_UP = (
    r"ChildFailedError|failed \(exitcode|\bexitcode +: -?[1-9]|returned non-zero exit status|"
    r"(?:[Ee]xited|terminated|finished|failed) with (?:exit |return |error )(?:code|status):? -?[1-9]|"
    r"exits with return code = -?[1-9]|exited with non-zero status|MPI_ABORT was invoked|^\S+ FAILED$"
)
# A program ends on these, however much it prints afterwards.
_FATAL = (
    r"terminate called |terminating (?:with|due to) uncaught|\bpanicked at |Check failed: |Fatal Python error: |"
    r": Assertion .* failed\.$|\bfailed assertion |(?:^|\s)make(?:\[\d+\])?: \*\*\* |\bCMake Error|"
    r"error: subprocess-exited-with-error|Error executing job with overrides|command buffer exited with error"
)
# Programs also log these and go on, so they count only near the end, or if a launcher gives up.
_ERROR_LEVEL = (
    r"^\W*(?:[\w./ -]{1,60}: )?(?i:fatal(?: error)?|error):(?! *[\d.]+%?(?:\s|,|$))|"
    r"^\W*(?:CUDA|HIP|NCCL|MIOpen|cuDNN|RCCL|OMP:) [Ee]rror\b|"
    r"^.{0,100}?(?<![\w'\"=/.])(?:ERROR|FATAL|CRITICAL)(?: *[]:|-]|  | \d| [A-Z]?[a-z])|^Error \w+ing [\w ]{1,30}: "
)
_STOCK = r"not a git repository|collect2: "  # of trackers, and of DeepSpeed's probes for libraries
_ORIGIN = r"\W*(?:\S+:\d+\W* - )?"  # where a logger was called
_LAST_LINES = 5


class PrintedError(NamedTuple):
    """A line that reports a failure."""

    line_index: int
    message: str  # without its level; empty if it says only that some other process failed


def printed_errors(log: Log) -> list[PrintedError]:
    """Return the failures that the run did not get past, those with a message of their own first."""
    indices = [index for index in range(len(log.lines)) if not log.goes_on_after(index)]
    gave_up = [index for index in indices if re.search(_LAUNCHER_GAVE_UP, log.lines[index].body)]
    gave_up = [index for index in gave_up if index not in log.code] or gave_up
    last_step = max((index for index in range(len(log.lines)) if log.shows_progress(index)), default=0)
    first_suspect = last_step if gave_up else max(last_step, len(log.lines) - _LAST_LINES)
    errors = []
    for index in sorted(set(indices) - set(gave_up) - log.code):
        line = log.lines[index]
        if log.finishes_after(index) or log.raised_at(index) or log.shows_progress(index):
            continue
        if re.search(_FATAL, line.body):
            errors.append(PrintedError(index, line.body))
        elif index >= first_suspect and _is_error_level(line.text, line.body):
            errors.append(PrintedError(index, _without_level(line.body)))
    # Of what a program logged before it ended, the last is the likeliest reason.
    return errors[-_LAST_LINES:] + [PrintedError(index, "") for index in gave_up]


def _is_error_level(text: str, body: str) -> bool:
    return any(re.search(_ERROR_LEVEL, part) for part in (text, body)) and not re.search(_STOCK, text)


def _without_level(body: str) -> str:
    return re.sub(rf"^.{{0,100}}?\b(?:ERROR|FATAL|CRITICAL|[Ee]rror:){_ORIGIN}", "", body)
