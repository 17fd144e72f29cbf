"""Protection for one process, from before torch is imported until the process ends. Imports no torch itself."""

import atexit
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, ClassVar

from relight.record.console import say
from relight.record.errors import RecordError, chain_of, reason
from relight.record.files import shown
from relight.record.folder import RunFolder
from relight.record.incident import Incident, Outcome, is_echo
from relight.record.joining import move_together, start_or_join
from relight.record.journal import Journal
from relight.record.launch import Launch, Program
from relight.record.member import Member
from relight.record.persist import close_out
from relight.record.policy import Policy, check_policy
from relight.record.slots import SharedMemory
from relight.report.text import ending_text, resume_advice
from relight.supervisor.line import Line
from relight.supervisor.watch import abort
from relight.trainer.answering import Answering
from relight.trainer.exiting import die_of, fail_on_exit, note_exit_codes, patient_with_ctrl_c, signal_behind
from relight.trainer.imports import load_extension_in_ipython, when_imported
from relight.trainer.notices import Notices
from relight.trainer.tracebacks import hide_own_frames, plain_incident, uncaught_error
from relight.trainer.workers import workers_may_die

if TYPE_CHECKING:
    from relight.trainer.replaying import Replay
    from relight.trainer.training import Training

_OLDEST_TORCH = (2, 9)


def protect_this_process(
    folder: str | os.PathLike[str] | None, policy: Policy | None, *, for_run: bool = False
) -> "Protection":
    check_policy(policy)
    if Protection.active is None:
        load_extension_in_ipython()
    if Protection.active and for_run:
        Protection.active.make_way_for_run(None if folder is None else Path(folder))
    protection = Protection.active
    if protection is None:
        program = _own_program()
        member = _own_membership()
        journal = start_or_join(program, None if folder is None else Path(folder), member)
        launch = Launch(
            program=program,
            folder=str(journal.folder.path),
            folder_was_named=folder is not None,
            restarted=bool(member and member.attempt),
        )
        protection = Protection(journal, launch)
        protection.start()
        protection.take_excepthook()
        note_exit_codes(protection.note_exit_code)
    elif folder is not None:
        protection.move_to(Path(folder))
    if policy is not None:
        protection.set_policy(policy)
    return protection


def _own_membership() -> Member | None:
    """Ranks that torch.multiprocessing has spawned have no variables to tell, but by now their process group."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return Member.of_rank(dist.get_rank(), dist.get_world_size())
    return Member.of_environment()


def _own_program() -> Program:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if not hasattr(sys.modules["__main__"], "__file__"):
        return Program(name="python")
    name = spec.name.removesuffix(".__main__") if spec and spec.name != "__main__" else None
    return Program(name=name or sys.argv[0], is_module=bool(name), arguments=sys.argv[1:], cwd=os.getcwd())


class Protection:
    active: ClassVar["Protection | None"] = None

    def __init__(self, journal: Journal, launch: Launch) -> None:
        self.journal = journal
        self.program, self.restarted, self.folder_was_named = launch.program, launch.restarted, launch.folder_was_named
        self.training: Training | None = None
        self.ask_for_spare: Callable[[], None] = lambda: None
        self._launch, self._policy = launch, launch.policy
        self._supervised = bool(launch.shared_memory)
        self._memory = SharedMemory(launch.shared_memory) if self._supervised else SharedMemory.create()
        self._memory.set_inheritable(False)
        self._replay: Replay | None = None
        self._notices = Notices(journal)
        self._pid = os.getpid()
        self._outcome: Outcome | None = None
        self._exit_code: object = None
        self._given_up = False
        self._answering: Answering | None = None
        self._keepers_line: int | None = None
        self._handled: BaseException | None = None
        self._hooks = ExitStack()  # A notebook may unload relight.

    @property
    def resume_from(self) -> RunFolder | None:
        if self._replay and self._launch.replay_of:
            return None if self._replay.batch else RunFolder(Path(self._launch.replay_of))
        return self.journal.folder

    @property
    def last_resumable_step(self) -> int:
        return self._replay.step if self._replay else sys.maxsize

    def start(self) -> None:
        Protection.active = self
        atexit.register(self._at_exit)
        self._hooks.callback(atexit.unregister, self._at_exit)
        line = self._launch.line
        if line is None and self.journal.member:
            self._keepers_line, line = Line.pair()
        if line is not None:
            self._answering = Answering(line, self._give_up)
        os.register_at_fork(after_in_child=self._step_aside)
        self._hooks.callback(when_imported("torch", self._protect_training))

    def make_way_for_run(self, folder: Path | None) -> None:
        """A script has one `Run`. A notebook makes another each time that its cell is run."""

    def restored(self, step: int) -> None:
        """`relight.restore` has loaded a checkpoint. A notebook counts on from its step."""

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy
        if self.training and not self._replay:
            self.training.loop.gate.policy = policy

    def move_to(self, path: Path) -> None:
        """The script names a folder. One that the command line has named comes first."""
        if self._launch.replay_of or path.resolve() == self.journal.folder.path.resolve():
            return
        if self.folder_was_named:
            say(
                f"relight: this run is kept in {shown(self.journal.folder.path)}, which was named first, not in {path}."
            )
            return
        if self.training:
            self.training.saver.dismiss_keeper()
        move_together(self.journal, self.program, path)
        self._start_watch()
        self.folder_was_named = True

    def note_exit_code(self, code: object) -> None:
        self._exit_code = code

    def stop_in_order(self, number: int) -> None:
        """Save, and say how to go on. The caller ends the process."""
        assert self.training
        self._outcome = "interrupted"
        with suppress(Exception):
            for incident in self.training.explain([]):
                self._notices.report(incident)
        lines = [f"relight: stopped by {signal.Signals(number).name} at step {self.training.loop.steps.count}"]
        with self.training.stop.postponed():
            lines.append(self.training.rescuer.rescue(None))
        if self._launch.reports_itself and not self.journal.rank:
            say("\n".join(filter(None, [*lines, self._how_to_resume()])))

    def _give_up(self, gpu_waits: bool) -> None:
        """In the answering thread: the script hangs, or another rank has failed. The supervisor tells the user."""
        if self._outcome or (self.training and self.training.stop.agreed):
            return
        self._outcome, self._given_up = "failed", True
        with suppress(Exception):
            if self.training and not gpu_waits and self.training.loop.may_have_trained:
                self.training.freeze()
                with self.training.stop.postponed():
                    self.training.rescuer.rescue(None)
        die_of(signal.SIGKILL)

    def _yield_if_given_up(self) -> None:
        if self._given_up:
            threading.Event().wait()

    def _start_watch(self) -> None:
        """For a rank that has no parent of relight's."""
        if self.training and self._keepers_line is not None:
            self.training.saver.keepers_line = self._keepers_line
            self.training.saver.start_keeper()

    def _stop_now(self, number: int) -> None:
        """As the signal would have under python, without unwinding the script."""
        if self._outcome is None:
            self.stop_in_order(number)
        self._close_out()
        die_of(number)

    def _how_to_resume(self) -> str:
        resumable = self.training and self.training.rescuer.declared
        return resume_advice(self.program, self.journal.folder) if resumable else ""

    def take_excepthook(self) -> None:
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, _trace: TracebackType | None) -> None:
            message = self._failed(error)
            try:
                previous(kind, error, error.__traceback__)
            finally:
                if message:
                    say(f"\n{message}")

        sys.excepthook = hook

    def script_exited(self, leaving: SystemExit) -> None:
        """Launchers such as Hydra catch the script's exception, print it, and call sys.exit(1)."""
        if (number := signal_behind(leaving)) and self.training and not self._outcome:
            self.stop_in_order(number)
        if leaving.code not in (0, None) and self.training and not self._outcome and (message := self._failed(leaving)):
            say(message)

    def _protect_training(self, torch: ModuleType) -> None:
        version = str(getattr(torch, "__version__", ""))
        off = "The guard and the rescue are off; the run goes on."
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH or sys.platform != "linux":
            say(f"relight: protection needs Linux and torch 2.9 or newer, and this is torch {version}. {off}")
        elif os.getpid() == self._pid:
            try:
                from relight.trainer.training import Training

                self.training = Training(
                    self.journal,
                    self._policy,
                    self._notices,
                    self._memory,
                    snapshot_every=self._launch.snapshot_every,
                    stop_now=self._stop_now,
                )
                if self._supervised:
                    self.training.loop.gate.how_to_skip = self.program.command_with("--on-bad-batch", "skip")
                # The slots hold what a single process resumes from.
                self.training.saver.automatic = not self.restarted or self.journal.member is not None
                if self._answering:
                    self._answering.loop = self.training.loop
                self._start_watch()
                if self._launch.replay_of:
                    from relight.trainer.replaying import Replay

                    self._replay = Replay(
                        self.training,
                        self.journal,
                        RunFolder(Path(self._launch.replay_of)),
                        use_batch=self._launch.replay_batch,
                    )
            except Exception as error:
                say(f"relight: cannot protect torch {version} ({type(error).__name__}: {reason(error)}). {off}")
            else:
                self._watch_threads(self.training)

    def _watch_threads(self, training: "Training") -> None:
        previous = threading.excepthook

        def hook(failure: threading.ExceptHookArgs) -> None:
            error = failure.exc_value
            is_trainer = threading.get_ident() == training.loop.thread and not isinstance(error, SystemExit)
            message = self._failed(error) if error and is_trainer else None
            previous(failure)
            if message:
                say(f"\n{message}")

        threading.excepthook = hook

    def _step_aside(self) -> None:
        """In a forked child, such as a loader's worker."""
        if self._replay and self._replay.forking:
            self._pid = os.getpid()
        elif self.training:
            self.training.close_in_child(self._pid)
            self.training = None

    def _failed(self, error: BaseException) -> str | None:
        """Record the failure and rescue the state. Returns the message for the user. Never raises."""
        hide_own_frames(error)
        if os.getpid() != self._pid or error is self._handled:
            return None
        self._yield_if_given_up()
        if isinstance(error, RecordError) and not (self.training and self.training.rescuer.has_trained):
            # A refusal to start or resume. Its message says all, and there is nothing to save.
            self._outcome = "failed"
            return None
        self._handled = error
        interrupted = any(isinstance(link, KeyboardInterrupt) for link in chain_of(error))
        self._outcome = "interrupted" if interrupted else "failed"
        causes = [] if interrupted else [link for link in chain_of(error) if not isinstance(link, SystemExit)]
        try:
            with patient_with_ctrl_c(), workers_may_die():
                incidents = self.training.explain(causes) if self.training else list(map(plain_incident, causes[:1]))
                if self._replay:
                    self._replay.failed(incidents)
                    return None
                for incident in incidents:
                    self._notices.report(incident)
                saved = self._rescue(error, incidents, interrupted)
        except (Exception, KeyboardInterrupt) as own_error:
            if causes and not self._notices.has_stopped:  # The decision on a restart needs an incident.
                self._notices.report(plain_incident(causes[0]))
            return f"relight: the rescue did not finish ({reason(own_error)})."
        if self.journal.member and not interrupted and not all(map(is_echo, incidents)):
            abort(self.journal)
        if not self._launch.reports_itself or (self.journal.member and incidents and all(map(is_echo, incidents))):
            return None
        if self.training is None or not (incidents or saved):
            return None  # The traceback has said all there is to say.
        if incidents:
            return ending_text(incidents, saved, self.journal.member.size if self.journal.member else 1)
        what = "interrupted" if interrupted else "the script exited with an error"
        lines = [f"relight: {what} at step {self.training.loop.steps.count}", saved, self._how_to_resume()]
        return "\n".join(filter(None, lines))

    def _rescue(self, error: BaseException, incidents: list[Incident], interrupted: bool) -> str:
        if self.training is None or not (incidents or interrupted or self.training.loop.steps.count):
            return ""
        with self.training.stop.postponed():
            saved = self.training.rescuer.rescue(error)
            if incidents:
                self.training.rescuer.keep_batch(incidents[0])
        return saved

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        self._yield_if_given_up()
        if self._outcome is None and (error := uncaught_error()) and (message := self._failed(error)):
            say(f"\n{message}")
        if self._outcome is None and self._exit_code not in (0, None):
            self.script_exited(SystemExit(self._exit_code))
            self._outcome = "failed"
        if self._replay:
            self._replay.finished()
            self._outcome = "failed"
        if self._outcome is None and self.training:
            try:
                self.training.finish()
            except Exception as error:
                say(self._failed(error) or "")
                fail_on_exit()
        if self.training and self._outcome is None:
            self._notices.sum_up(self.training.loop.steps.count)
        self._close_out()

    def _close_out(self) -> None:
        """Not left to the supervisor, which may be dead or may never have been."""
        if self.training is None:
            self.journal.ended(self._outcome or "finished", None)
            return
        with self.training.stop.postponed(), workers_may_die():
            with suppress(Exception):
                self.training.saver.snapshots.wait()
            if self.journal.member is None:
                self.training.saver.dismiss_keeper()
            self._outcome = self._outcome or "finished"
            self.journal.ended(self._outcome, None)
            try:
                rank = self.journal.rank if self.journal.member else None
                close_out(self._memory, self.journal.folder, rank, in_step=bool(self.training.stop.agreed))
            except RecordError as problem:
                self.journal.not_saved(str(problem))
                say(f"relight: {problem}")
            with self._memory.all_held():  # A rank's keeper may be joining the parts of all.
                self.training.saver.dismiss_keeper()
