"""The mode of a script under `relight run --resume`. Imports no torch."""

import importlib
from types import CodeType
from typing import TYPE_CHECKING

from relight.record.checkpoint.manifest import resumable_step
from relight.record.loops import match_all
from relight.record.resuming import checkpoint_to_reenter, frame_sites, refusal
from relight.runtime.rewriting import RewrittenLoops
from relight.runtime.script_mode import ScriptMode
from relight.util.console import say
from relight.util.shadowing import scripts_modules_hidden

if TYPE_CHECKING:
    from relight.runtime.wiring import Training


class ResumingMode(ScriptMode):
    """Leads the script back into its loops, if its folder has such a checkpoint. A `Run` finds its own way."""

    def prepare(self) -> None:
        """Raises RecordError."""
        self._checkpoint = checkpoint_to_reenter(self.process.events.folder)
        self._loops = RewrittenLoops(match_all(frame_sites(self._checkpoint)) if self._checkpoint else [])
        if self._checkpoint:
            self._loops.install(self.process.hooks)

    def code_of(self, file: str) -> CodeType | None:
        return self._loops.code_of(file)

    def on_protected(self, training: "Training") -> None:
        super().on_protected(training)
        events = self.process.events
        if self._checkpoint:
            with scripts_modules_hidden():  # By name, since that module builds on torch.
                make = importlib.import_module("relight.runtime.reentry").Reentry
            self._loops.guide = make(self._checkpoint, self._loops.loops, training, events)
        elif not resumable_step(events.folder):
            training.checkpointer.discovered.switch_on()
        events.resumable(self.process.config.policy)

    def at_exit(self) -> None:
        guide = self._loops.guide
        if self._checkpoint and not (guide and guide.has_arrived) and self.process.shutdown.outcome is None:
            header = next(site.loops[0].header for site in frame_sites(self._checkpoint) if site.loops)
            say(f"relight: {refusal(self._checkpoint, f'the script has not come to its place in `{header}`')}")
            self.fail_at_exit(SystemExit(1))
        super().at_exit()
