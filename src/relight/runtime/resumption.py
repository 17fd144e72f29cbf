"""What a process under `--resume` goes on from, and seeing to it that it gets there."""

from collections.abc import Callable
from typing import NoReturn

from relight.record.checkpoint.handover import offered_snapshot
from relight.record.checkpoint.manifest import LOOPS, POSITION, TRAINING, Checkpoint
from relight.record.events.reader import trainings_in
from relight.record.events.writer import EventWriter, Role
from relight.record.folder import RunFolder
from relight.record.places import has_had_place
from relight.record.resuming import left_in_memory, refusal, resume_point, resume_points
from relight.record.shm import SharedMemory
from relight.runtime.loop_heads import own_frames
from relight.runtime.own_program import own_program
from relight.runtime.placement import Placement
from relight.runtime.reentry import Reentry
from relight.runtime.resume import wait_for_disk
from relight.runtime.rewriting import rewritten_loops
from relight.runtime.wiring import Training
from relight.torch_utils import distributed
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.files import display_path


class Resumption:
    """Chooses an unmodified script's checkpoint once the process has its folder. A `Run` finds its own.

    Until the script has come back to that checkpoint's position, no snapshot is taken that could replace it.
    """

    def __init__(
        self,
        training: Training,
        events: EventWriter,
        memory: SharedMemory,
        placement: Placement,
        take_place: Callable[[], None],
    ) -> None:
        self.awaited: Checkpoint | None = None
        self._training, self._events, self._placement, self._take_place = training, events, placement, take_place
        self._memory, self._loops = memory, rewritten_loops()
        self._folder: RunFolder | None = None
        self._loops.on_header, training.position.before_open = self.on_header, self._before_open

    @property
    def awaited_training(self) -> int | None:
        """Which of a framework's trainings is to go on, counted from 1."""
        saved = self.awaited
        return int(saved.entries[POSITION].state[TRAINING]) if saved and saved.resumable else None

    def begin(self) -> None:
        """Take up the checkpoint of the process's folder, if it has one by now."""
        training, events = self._training, self._events
        if not self._placement.is_placed or self.awaited or self._folder == events.folder:
            return
        self._folder = events.folder
        events.resumable(training.gate.policy)
        in_memory = None if events.rank_info else left_in_memory(self._memory, events.folder)
        if not offered_snapshot(events.folder):
            wait_for_disk(events.folder, events.rank_info)
        if (point := resume_point(events.folder, in_memory)) is None:
            training.checkpointer.discovered.switch_on()
            self._say_if_anew()
        elif point.resumes_on_request:
            self.awaited, training.checkpointer.discovered.automatic = point, False
            try:
                if LOOPS in point.entries:
                    self._loops.guide = Reentry(self._loops, training, events, self._memory, self.refuse, self.arrive)
                elif self.awaited_training != 1:  # The earlier ones will overwrite that record.
                    training.resume_check.read_record(point.step)
            except RecordError as problem:
                self.refuse(str(problem))

    def arrive(self) -> None:
        self.awaited = None
        self._training.checkpointer.discovered.switch_on()

    def refuse(self, why: str) -> NoReturn:
        """End the script with an exit, which its own `except Exception` does not catch."""
        self.say_refusal(why)
        raise SystemExit(2)

    def say_refusal(self, why: str) -> None:
        self._training.checkpointer.switch_off()
        if self.awaited and distributed.is_first_to(f"{self._events.attempt_name}/refuse"):
            say(f"relight: {refusal(self.awaited, why)}")

    def on_header(self) -> None:
        """Become the trainer at a saved loop. The first sign of training would come too late, inside it."""
        if self._folder is None and self._has_begun_like_a_trainer():
            self._take_place()

    def _before_open(self) -> None:
        """Do the same before a loader is opened, since a pass may begin ahead of its loop."""
        is_near = self._folder is None and self._has_begun_like_a_trainer()
        if is_near and (self._events.role is Role.OWN or has_had_place(self._placement.command, own_program())):
            self._take_place()

    def _has_begun_like_a_trainer(self) -> bool:
        """Return whether the outermost function is that of a saved stack. A launcher may run the same file."""
        return any(frame.f_code.co_name == sites[0].name for sites in self._loops.stacks for frame in own_frames()[:1])

    def _say_if_anew(self) -> None:
        """Say so if this training starts from its beginning while the run has one that nobody has taken up."""
        root = self._placement.command.root
        for saved in () if self._events.rank else resume_points(root)[:1]:
            if (folder := RunFolder(saved.path.parents[1])) not in trainings_in(root) and saved.resumes_on_request:
                whose = "is that of another script, or of other arguments"
                say(f"relight: this training starts anew. The checkpoint in {display_path(folder.path)} {whose}.")
