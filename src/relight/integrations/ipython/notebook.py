"""Protection for a kernel, where an error ends a cell and not the process. Imports no torch itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from relight.integrations.ipython.restore_hint import restore_hint, restore_line
from relight.record.checkpoint.manifest import Checkpoint, SaveResult, list_checkpoints
from relight.record.config import Program, RunConfig
from relight.record.events.reader import read_run_state
from relight.record.folder import runs_at
from relight.record.start import start_run
from relight.report.text import advice_text, incident_text, not_saved_text, saved_text
from relight.runtime.mode import Mode
from relight.runtime.process import ProtectedProcess
from relight.util.console import say
from relight.util.errors import RecordError, reason
from relight.util.files import display_path
from relight.util.format import counted
from relight.util.timeouts import WRITER_WAIT_OF_NOTEBOOK_S

if TYPE_CHECKING:
    from relight.integrations.ipython.cell_hooks import CellHooks, CellResult
    from relight.runtime.wiring import Training

_LOST_DEVICE = "The device cannot be used again until the kernel is restarted."


class Notebook(Mode):
    """Protects a kernel, and tells the user how each cell has ended.

    Every checkpoint comes from a snapshot. A rescue would tell the checkpoint writer that no newer state can follow.
    """

    advises_resume = False

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._cells: CellHooks | None = None
        self._has_run = self._saw_torch = False
        self._hint: str | None = None  # how to get the weights back, once the device is lost
        self._fault: BaseException | None = None  # Held, because freeing its frames' tensors could abort the kernel.
        name = os.path.basename(os.environ.get("JPY_SESSION_NAME", ""))
        program = Program(name=name if name.endswith(".ipynb") else "notebook")
        self.events = start_run(program, None)
        config = RunConfig(program=program, folder=str(self.events.folder.path), folder_was_named=False)
        self._process = ProtectedProcess(self.events, config, self)
        self._process.start()

    def close(self) -> None:
        """Write the last snapshot, remove every hook and give the memory back."""
        self._persist()
        self.at_exit()
        self._process.close(device_is_lost=self._fault is not None)
        self._cells, self._variables = None, {}

    def can_protect(self) -> bool:
        """Return False if the device failed before relight was loaded, after saving what the CPU holds."""
        self._saw_torch = True
        with suppress(ImportError, AttributeError):  # A torch that is too old, as the caller will say.
            from relight.torch_utils.devices import device_fault

            if fault := device_fault(wait=True):
                self._lose_device(fault)
                say(f"relight: the device had failed before relight was loaded. {_LOST_DEVICE}\n{self._hint}")
                return False
        return True

    def on_protected(self, training: "Training") -> None:
        from relight.integrations.ipython.cell_hooks import CellHooks

        self._cells = CellHooks(training, self._variables)

    def before_run(self) -> None:
        """Give each `Run` a run folder of its own, or it would resume from the one before."""
        if self._hint:
            raise RuntimeError(f"relight.Run: {_LOST_DEVICE}\n{self._hint}")
        if self._has_run or (self._process.training and self._process.training.loop.step):
            variables = self._variables  # `close` lets go of them.
            self.close()
            successor = Notebook(variables)
            successor._has_run = True
            successor._process.set_policies(self._process.config.policy, self._process.config.on_divergence)
        self._has_run = True

    def on_restore(self, step: int) -> None:
        if self._cells and not self._has_run:
            self._cells.restored(step)

    def at_exit(self) -> None:
        """Record the end. The last snapshot is left to the checkpoint writer: Jupyter kills a slow kernel."""
        # Never "finished" once there are weights to keep: more cells could always follow.
        has_state = self._snapshot_step() is not None or list_checkpoints(self.events.folder)[0]
        outcome = self._process.shutdown.outcome or ("interrupted" if has_state else "finished")
        self.events.ended("failed" if self._fault else outcome, None)

    def on_load(self) -> None:
        """Take over the step count, and say what the last kernel has saved if it died without saying so."""
        if self._cells:
            self._cells.count_earlier_steps()
        with suppress(RecordError):
            if saved := self._saved_by_dead_kernel():
                how = f"To load it: {restore_line(saved, self.events.folder)}"
                say(f"relight: the last kernel here ended in a fault.\n{saved_text(saved)}\n{how}")

    def error_left_by_cell(self) -> BaseException | None:
        """Return the error to fail a cell with that raised none, as for a bad index with no update after it."""
        if self._cells and not self._cells.trains_elsewhere:
            with _own_faults_said():
                return self._cells.unraised_error()
        return None

    def end_cell(self, error: BaseException | None) -> bool:
        """Say how the cell ended. Return whether the error's traceback was cut short, to free its tensors."""
        if self._hint and error and type(error).__name__ == "AcceleratorError":
            say(f"relight: {_LOST_DEVICE}\n{self._hint}")
        if self._cells and not self._cells.trains_elsewhere:
            with _own_faults_said():
                result = self._cells.end(error)
                self._report(result, error)
                return result.traceback_cut
        return False

    def status(self) -> str:
        """Return the text of `%relight`."""
        folder, training = self.events.folder, self._process.training
        if self._hint:
            lines = [f"relight is off. {_LOST_DEVICE}", self._hint]
        elif training:
            on_bad_batch = {"stop": "raises an error", "skip": "is skipped", "warn": "is reported"}[
                training.gate.policy
            ]
            step = self._snapshot_step()
            lines = [
                f"relight is on: {counted(training.loop.step, 'step')} so far, and a bad batch {on_bad_batch}.",
                "No snapshot in memory." if step is None else f"Snapshot in memory: step {step}",
                *map(saved_text, list_checkpoints(folder)[0][:1]),
            ]
        else:
            lines = ["relight is off." if self._saw_torch else "relight is waiting for torch to be imported."]
        last = "No incidents."
        if incidents := read_run_state(folder).incidents:
            last = f"Last of {counted(len(incidents), 'incident')}: {incident_text(incidents[-1])}"
        return "\n".join([*lines, f"Run folder: {display_path(folder.path)}", last])

    def _report(self, result: "CellResult", error: BaseException | None) -> None:
        """Record the cell's incidents, save if the weights are at risk, and print what the traceback has not said."""
        reported = [self._process.reporter.report(incident) for incident in result.incidents]
        told = [f"relight: {incident_text(incident)}" for incident in result.incidents if incident is not result.shown]
        closing = list(result.notes)
        if result.fault:
            self._lose_device(error or result.fault, result.main_model)
            closing = [_LOST_DEVICE, self._hint or ""]
        elif result.has_non_finite_weights:
            closing = ["The weights in this kernel are spoiled.", self._saved_lines(self._persist(), result.main_model)]
        closing.append(advice_text(reported[0].advice if reported else []))
        if message := "\n\n".join(filter(None, [*told, "\n".join(filter(None, closing))])):
            say(message if told else f"relight: {message[:1].lower()}{message[1:]}")

    def _saved_by_dead_kernel(self) -> Checkpoint | None:
        """Return the newest trained checkpoint of the run before this one, if that was this notebook and it died."""
        for run in runs_at(self.events.folder.path.parent)[1:2]:
            last = read_run_state(run)
            if last.program and last.program.name == self._process.config.program.name and not last.live:
                if last.writer:
                    last.writer.wait(WRITER_WAIT_OF_NOTEBOOK_S)
                if last.outcome in (None, "failed"):
                    return next((checkpoint for checkpoint in list_checkpoints(run)[0] if checkpoint.step), None)
        return None

    def _lose_device(self, fault: BaseException, main_model: str | None = None) -> None:
        """Switch the protection off, save what can be saved, and set the hint on how to get it back."""
        cells, self._cells, self._fault = self._cells, None, fault
        if training := self._process.training:
            training.close()  # Or work on the CPU would fail too, in relight's hooks.
        if cells and training and cells.restored_at == training.loop.step:
            self._hint = "Nothing has been trained since the restore: after the restart, restore again."
        elif checkpoint := self._persist():
            self._hint = self._saved_lines(checkpoint, main_model)
        elif self._snapshot_step() is not None:
            self._hint = "The snapshot stays in memory. Make room on the disk: it is written when the kernel ends."
        else:
            self._hint = self._save_from_host()

    def _save_from_host(self) -> str:
        """Save what the variables hold on the CPU, and return the text that says so."""
        from relight.state.cpu_salvage import save_what_is_on_host

        self.events.not_saved("the weights were on a device that could no longer be read.")
        try:
            checkpoint = save_what_is_on_host(self.events.folder, self._variables)
            rest = self._saved_lines(checkpoint) if checkpoint else "No variable holds weights on the host."
        except RecordError as problem:
            rest = not_saved_text(str(problem))
        return f"Tensors on the GPU cannot be read, and there is no snapshot of them: they are lost.\n{rest}"

    def _snapshot_step(self) -> int | None:
        return self._process.training.checkpointer.snapshot_step() if self._process.training else None

    def _persist(self) -> Checkpoint | None:
        """Write the newest snapshot, and return the newest checkpoint that there is."""
        result = self._process.training.checkpointer.persist() if self._process.training else SaveResult()
        if result.problem:
            self.events.not_saved(result.problem)
            say(f"relight: {result.problem}")
        return result.checkpoint or next(iter(list_checkpoints(self.events.folder)[0]), None)

    def _saved_lines(self, checkpoint: Checkpoint | None, main_model: str | None = None) -> str:
        if checkpoint is None:
            return not_saved_text("there is no snapshot from before that.")
        return restore_hint(checkpoint, self.events.folder, self._variables, main_model)


@contextmanager
def _own_faults_said() -> Iterator[None]:
    """Turn an error of relight's own into one line, so that it does not fail the user's cell."""
    try:
        yield
    except Exception as error:
        say(f"relight: the check after this cell failed ({type(error).__name__}: {reason(error)}).")
