"""Failures that are no Python exception, and lines that only look like them."""

import pytest

from relight.diagnose.logs.explain import explain_text
from support.logs import PROGRESS, traceback

NO_COMMAND = "job.sh: line 4: conda: command not found\n"
NO_CONFIG = "2026-03-01 10:00:00 | ERROR | fit:main:12 - The file conf/a.yaml does not exist\n"
CHATTER = "closing a file\n" * 9
GAVE_UP = "srun: error: gpu4: task 0: Exited with exit code 1\n"

CAUSES = {
    NO_COMMAND: "missing-package",
    "[10:00:00] gpu4: " + NO_COMMAND: "missing-package",
    "/bin/sh: 1: sox: not found": "missing-package",
    "job.sh: line 9: --epochs: command not found": "invalid-configuration",
    "job.sh: line 9: optim.lr=0.1: command not found": "invalid-configuration",
    "job.sh: line 2: $'\\r': command not found": "text-encoding",
    "bash: tools/fit.sh: No such file or directory": "missing-file",
    "bash: ./fit.sh: Permission denied": "permission-denied",
    "LLVM ERROR: Cannot select: intrinsic\nAborted (core dumped)": "compile-failed",
    "python: Ops.cpp:9: mlir::Value lower(): Assertion `rank == 2' failed.": "compile-failed",
    "ops/scan.cu(40): error: identifier is undefined": "compile-failed",
    "ops/scan.cpp:3:10: fatal error: pybind11/stl.h: No such file or directory": "compile-failed",
    "ERROR: Could not find a version that satisfies the requirement torch==1.4": "version-conflict",
    "plugin.so: undefined symbol: pack (ignored)\n*** An error occurred in MPI_Init_thread": "rendezvous-failed",
    "['python', 'fit.py'] exits with return code = -6": "killed",
    "free(): invalid pointer": "killed",
    PROGRESS + NO_CONFIG: "missing-file",
    NO_CONFIG + CHATTER + GAVE_UP: "missing-file",
    "a.cc:7 Check failed: the shapes must match\n" + CHATTER + "Aborted (core dumped)": "shape-mismatch",
    "  what():  The mask has the wrong dtype": "dtype-mismatch",
}
UNKNOWN = (
    "terminate called after throwing an instance of 'std::logic_error'\n" + CHATTER,
    "thread 'main' panicked at src/lib.rs:10:5:\n" + CHATTER,
    "mpirun detected that one or more processes exited with non-zero status",
    "Error running job: no luck",
)
HEALTHY = (
    NO_COMMAND + PROGRESS,
    NO_COMMAND + "Training finished",
    NO_CONFIG + CHATTER,
    NO_CONFIG + "step 1 | loss 2.0",
    NO_CONFIG + "Training finished",
    "fatal: not a git repository (or any of the parent directories): .git",
    "ld: cannot find -laio\ncollect2: error: ld returned 1 exit status",
    "log_level: ERROR",
    "ERROR RATE: 0.12",
    "Process finished with exit code 0",
)


@pytest.mark.parametrize("log", CAUSES)
def test_a_printed_error_gets_a_guess(log):
    found = explain_text(log)
    assert (found.cause, found.certain) == (CAUSES[log], False)
    assert found.evidence[0] in log


@pytest.mark.parametrize("log", UNKNOWN)
def test_a_printed_error_without_a_cause_is_still_a_failure(log):
    found = explain_text(log)
    assert (found.cause, found.evidence) == (None, log.splitlines()[:1])


@pytest.mark.parametrize("log", HEALTHY)
def test_an_error_that_the_run_got_past_is_no_failure(log):
    found = explain_text(log)
    assert (found.cause, found.evidence) == (None, [])


@pytest.mark.parametrize("before", [NO_COMMAND, NO_CONFIG])
def test_an_exception_outweighs_a_printed_error(before):
    assert explain_text(before + traceback("KeyError: 3")).evidence == ["KeyError: 3"]
