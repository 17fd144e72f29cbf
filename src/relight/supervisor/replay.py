"""Starting a replay: the script once more, on the CPU, in a scratch run folder."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from relight.incidents.incident import Incident
from relight.record.command import COMMAND_VARIABLE, lending_variables
from relight.record.config import Program, RunConfig
from relight.record.events.reader import RunState, read_run_state
from relight.record.events.writer import read_steps_passed
from relight.record.failed_batch import read_failed_batch
from relight.record.folder import RunFolder
from relight.record.start import start_run
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.progress import polled_progress
from relight.util.secrets import REMOVED

_QUOTED_LINES = 8
_SECOND_TRY_S = 120.0


class ReplayFailed(Exception):
    """The script did not get as far as the failing step."""


def incident_to_replay(run_state: RunState) -> Incident | None:
    """Return the incident that stopped the run, or else the first one that it survived."""
    return next(iter(run_state.stops or run_state.incidents), None)


def replay(folder: RunFolder, program: Program | None = None, timeout_s: float | None = None) -> Incident | None:
    """Run the failing step on the CPU and return its incident, or None if it passes there.

    `program` overrides the recorded one, which lacks secret arguments. Raises RecordError or ReplayFailed.
    """
    run_state = read_run_state(folder)
    trainer = run_state.trainings.trainers.get(0)
    program = program or (run_state.script if trainer and trainer.followed else run_state.program)
    if (incident := incident_to_replay(run_state)) is None:
        raise RecordError(f"{display_path(folder.path)} has no incident to replay")
    if run_state.group:
        raise RecordError(f"{display_path(folder.path)} was a run of several ranks, and a replay is one process")
    if program is None or program.cwd is None or program.is_command or (trainer and not trainer.can_replay):
        raise RecordError(f"{display_path(folder.path)} was not made by a script, so there is nothing to run again")
    if not os.path.exists(program.cwd if program.is_module else os.path.join(program.cwd, program.name)):
        raise RecordError(f"cannot replay: {program.name} is no longer in {program.cwd}")
    config = RunConfig(program=program, folder="", policy="skip", replay_of=str(folder.path))
    found = _replay_once(config, incident.step or 0, timeout_s)
    if found is None and read_failed_batch(folder):
        # The batch was replayed as the first step, but the fault may need the steps before it, as after a warm-up.
        with contextlib.suppress(ReplayFailed):
            found = _replay_once(dataclasses.replace(config, replay_batch=False), incident.step or 0, _SECOND_TRY_S)
    return found


def _replay_once(config: RunConfig, step: int, timeout_s: float | None) -> Incident | None:
    with tempfile.TemporaryDirectory(prefix="relight-replay-") as path:
        scratch = start_run(config.program, Path(path)).folder
        with polled_progress("running the script on the CPU", lambda: (read_steps_passed(scratch) or 0) / (step + 1)):
            _run_script(dataclasses.replace(config, folder=path), scratch.output, timeout_s)
        result = read_run_state(scratch)
        if result.outcome == "finished":
            return next(iter(result.stops), None)
        lines = scratch.output.read_text(errors="replace").splitlines()[-_QUOTED_LINES:]
    if any(REMOVED in argument for argument in config.program.arguments):
        lines.append(f"(An argument was a secret and was not stored; the script got {REMOVED} for it.)")
    raise ReplayFailed("\n  ".join(["the script did not reach the failing step on the CPU. Its last output:", *lines]))


def did_not_come_back(folder: RunFolder) -> Incident:
    """Return the run's incident, reworded for a replay that has not reproduced it."""
    run_state = read_run_state(folder)
    original = incident_to_replay(run_state)
    assert original
    assert run_state.program
    return dataclasses.replace(
        original,
        certain=False,
        summary="The fault did not come back on the CPU.",
        details=[f"The run had said: {original.summary}"],
        advice=[
            "It may depend on the device, its precision or its random numbers. To stop at the kernel that fails: "
            f"CUDA_LAUNCH_BLOCKING=1 {run_state.program.command_with()}",
            "Replay runs the script as it is now, with the present environment variables: set those that the run had.",
        ],
    )


def _run_script(config: RunConfig, log: Path, timeout_s: float | None) -> None:
    inherited = {name: value for name, value in os.environ.items() if name != COMMAND_VARIABLE}
    with log.open("wb") as output:
        process = subprocess.Popen(
            config.command(),
            cwd=config.program.cwd,
            env={**inherited, **lending_variables(), "CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "disabled"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        process.wait(timeout_s)
    except subprocess.TimeoutExpired as error:
        raise ReplayFailed(f"it took more than {timeout_s:.0f} s. `relight replay` has no limit.") from error
    finally:
        with contextlib.suppress(ProcessLookupError):  # It ends in mid-step, and leaves its loaders' workers.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
