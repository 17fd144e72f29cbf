"""Watching one trainer: finding hangs, and ending the trainer when it hangs or another rank has failed."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

import psutil

from relight.record.events.reader import ChangingRunState
from relight.record.events.writer import EventWriter, Role
from relight.record.folder import RunFolder
from relight.record.heartbeat import Heartbeat, ProcessState, read_heartbeat, write_heartbeat
from relight.record.shm import SharedMemory
from relight.report.text import advice_text, incident_text
from relight.supervisor.watchdog.hang import explain_stall
from relight.supervisor.watchdog.liveness import MIN_LEARNED_LIMIT_S, TICK_S, LivenessProbe
from relight.supervisor.watchdog.stack_client import ANSWER_WAIT_S, DUMP_SIGNAL, GIVE_UP, StackClient
from relight.supervisor.watchdog.stacks import stack_text
from relight.supervisor.watchdog.usage import ProcessUsage, catches_signal
from relight.util.console import say
from relight.util.errors import reason
from relight.util.files import display_path, read_tail, replace_file
from relight.util.process import ProcessId
from relight.util.timeouts import SILENCE_LIMIT_S

EXIT_CODE_OF_A_HANG = 124  # as timeout(1) has it
_HEARTBEAT_EVERY_S = 10.0
_LIMIT_WHILE_STARTING_S = 60.0
_SAVING_PAUSE_S = 30.0
_MAX_REQUEST_BYTES = 64
_TIMEOUT_ADVICE = "To have such a run ended, and a relight.Run restarted: --hang-timeout SECONDS"


def abort(events: EventWriter) -> None:
    """Tell every rank's watchdog to end its trainer."""
    if events.rank_info:
        with contextlib.suppress(OSError):
            replace_file(events.folder.followed().abort_mark(events.attempt_name), "")


def is_aborted(events: EventWriter) -> bool:
    return events.rank_info is not None and events.folder.abort_mark(events.attempt_name).exists()


def stop_request_in(folder: RunFolder) -> str:
    """Return the supervisor's latest request to stop, or ""."""
    return read_tail(folder.stop_request, _MAX_REQUEST_BYTES).decode(errors="replace")


class Watchdog:
    """Writes a trainer's heartbeat, reports a stall, and with `timeout_s` ends the trainer after one.

    Each rank has a watchdog. That of the lowest living rank judges for all, from the heartbeats of the others.
    """

    def __init__(
        self,
        pid: int,
        stack_socket: socket.socket,
        events: EventWriter,
        memory: SharedMemory,
        timeout_s: float | None,
        command: RunFolder | None = None,
        earlier_request: str = "",
    ) -> None:
        # `command` is given for a followed trainer: the folder in which its supervisor asks it to stop.
        self._process, self._stacks, self._timeout_s = psutil.Process(pid), StackClient(stack_socket), timeout_s
        self._events = EventWriter(events.folder, events.rank_info, events.role)  # The thread may move it.
        self._memory, self._asking_folders = memory, [command, events.folder] if command else []
        # One from before this trainer began is not meant for it. The command may have had a new one since.
        self._known_stop_requests = self._stop_requests() - {stop_request_in(command) if command else ""}
        self._known_stop_requests.add(earlier_request)
        self._run_state: ChangingRunState | None = ChangingRunState() if events.role is Role.OWN else None
        self._probe = LivenessProbe(self._process, self._stacks, self._events, memory, timeout_s)
        self._heartbeat = self._written = Heartbeat(rank=events.rank)
        self._began = time.monotonic()
        self._next_heartbeat = self._began + (0 if events.rank_info else _HEARTBEAT_EVERY_S)
        self._last_request = self._stack_request()
        self.ended_trainer = self._warned = self._stack_saved = False
        self._done = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Watch during the block, in a thread that inherits the caller's signal mask."""
        (thread := threading.Thread(target=self._run, daemon=True)).start()
        try:
            yield
        finally:
            self._done.set()
            thread.join()
            self._stacks.close()

    def note_end(self, state: ProcessState) -> None:
        """Tell the other ranks that this trainer has ended."""
        if self._events.rank_info and not self._is_relieved():
            self._write(replace(self._heartbeat, state=state, sight=None))

    def _run(self) -> None:
        try:
            while not self._done.wait(TICK_S) and not self.ended_trainer:
                self._tick()
        except Exception as error:
            say(f"relight: the watch for hangs failed ({type(error).__name__}: {reason(error)}). The run goes on.")

    def _tick(self) -> None:
        self._events.move_to(self._events.folder.followed())
        if self._is_relieved():
            return
        self._pass_on_request_to_stop()
        heartbeat = self._heartbeat = self._probe.look()
        min_limit_s = self._timeout_s or MIN_LEARNED_LIMIT_S
        # Near a stall the rank that judges needs every heartbeat, and also the first one after it.
        is_urgent = self._events.rank_info and max(heartbeat.quiet_s, self._written.quiet_s) >= min_limit_s / 2
        if is_urgent or time.monotonic() >= self._next_heartbeat:
            self._write(heartbeat)
        if (request := self._stack_request()) != self._last_request:
            self._last_request = request
            self._save_stack()
        if heartbeat.quiet_s < min_limit_s:
            self._warned = self._stack_saved = False
        elif not self._warned:
            if not self._stack_saved:
                self._save_stack()
                self._stack_saved = True
            self._judge_stall()
        if is_aborted(self._events):
            self._end_trainer()

    def _is_relieved(self) -> bool:
        """Return whether the supervisor's process only waits for followed trainers, or is one. Those are watched."""
        if self._run_state is None:
            return False
        trainings = self._run_state.of(self._events.folder).trainings
        if trainings.is_own_trainer(self._events.rank):
            self._run_state = None
        return trainings.leaves_out(self._events.rank)

    def _pass_on_request_to_stop(self) -> None:
        for request in self._stop_requests() - self._known_stop_requests:
            self._known_stop_requests.add(request)
            with contextlib.suppress(ValueError, psutil.Error):
                if (number := int(request.split()[0])) not in self._memory.signals():
                    self._process.send_signal(number)

    def _stop_requests(self) -> set[str]:
        return set(map(stop_request_in, self._asking_folders)) - {""}

    def _judge_stall(self) -> None:
        """Report a hang if this is the lowest living rank, and all living ranks have been quiet for the limit."""
        heartbeats: list[Heartbeat] = []
        for heartbeat in map(self._heartbeat_of, range(self._events.ranks)):
            if heartbeat is None or (heartbeat.rank < self._events.rank and heartbeat.is_alive):
                return
            heartbeats.append(heartbeat)
        alive = [heartbeat for heartbeat in heartbeats if heartbeat.is_alive]
        quiet_s, limit_s = min(rank.quiet_s for rank in alive), min(rank.limit_s for rank in alive)
        if any(map(_is_starting, alive)):
            limit_s = max(limit_s, _LIMIT_WHILE_STARTING_S)
        if quiet_s < limit_s or is_aborted(self._events):  # A lower rank has judged, and has gone since.
            return
        incident = explain_stall(heartbeats, quiet_s)
        stack = self._events.folder.stack(self._events.rank if incident.rank is None else incident.rank)
        others = ", and so on" if len(heartbeats) > 1 else ""
        incident = incident.with_details(f"The Python stack is in {display_path(stack)}{others}.")
        if self._timeout_s:
            self._events.incident(incident)
            abort(self._events)
            self._end_trainer()
        else:
            self._warned = True
            self._events.incident(incident := replace(incident.with_advice(_TIMEOUT_ADVICE), action="warned"))
            say(f"relight: {incident_text(incident, len(heartbeats))}\n{advice_text(incident.advice)}")

    def _heartbeat_of(self, rank: int) -> Heartbeat | None:
        """Return a rank's heartbeat, or None while its first may still come."""
        if rank == self._events.rank:
            return self._heartbeat
        missing = Heartbeat(rank=rank, state="lost") if time.monotonic() - self._began > SILENCE_LIMIT_S else None
        return read_heartbeat(self._events.folder, rank, self._events.attempt_name) or missing

    def _write(self, heartbeat: Heartbeat) -> None:
        self._written, self._next_heartbeat = heartbeat, time.monotonic() + _HEARTBEAT_EVERY_S
        with contextlib.suppress(OSError):  # The event writer reports a full disk.
            write_heartbeat(self._events.folder, replace(heartbeat, attempt=self._events.attempt_name))

    def _stack_request(self) -> bytes:
        with contextlib.suppress(OSError):
            return self._events.folder.stack_request.read_bytes()
        return b""

    def _save_stack(self) -> None:
        text = "No answer.\n"
        if ProcessUsage.of(self._process).is_stopped:
            text = "The process is stopped, so its stack cannot be read.\n"
        elif sample := self._stacks.ask():
            text = stack_text(sample)
        elif catches_signal(self._process.pid, DUMP_SIGNAL):  # Otherwise the signal would end it.
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(DUMP_SIGNAL)
            text = self._stacks.read_dump() or text
        with contextlib.suppress(OSError):
            replace_file(self._events.folder.stack(self._events.rank), text)

    def _end_trainer(self) -> None:
        """Ask the trainer to save what it can, and then kill it and its descendants."""
        self.ended_trainer = True
        with contextlib.suppress(psutil.Error):
            descendants = self._process.children(recursive=True)
            if not ProcessUsage.of(self._process).is_stopped:
                self._wait_while_it_saves(has_answered=self._stacks.ask(GIVE_UP) is not None)
            with contextlib.suppress(psutil.Error):
                self._process.kill()
            # A loader's workers notice, and clear their temporary files away.
            deadline = time.monotonic() + ANSWER_WAIT_S
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    ProcessId.with_id(process.pid).wait(deadline - time.monotonic())
                    process.kill()

    def _wait_while_it_saves(self, *, has_answered: bool) -> None:
        """Wait for as long as the trainer writes.

        A trainer that has not answered is waited for while it computes: it may be collecting garbage, or exiting.
        """
        before, deadline = ProcessUsage.of(self._process), time.monotonic() + _SAVING_PAUSE_S
        while not self._done.wait(TICK_S) and time.monotonic() < deadline:
            usage = ProcessUsage.of(self._process)
            if usage.io_bytes != before.io_bytes:
                deadline = time.monotonic() + _SAVING_PAUSE_S
            elif not has_answered and usage.cpu_s == before.cpu_s and usage.status == psutil.STATUS_SLEEPING:
                return
            before = usage


def _is_starting(heartbeat: Heartbeat) -> bool:
    """Return whether a script has not begun to train, and so may be waiting for a lock, a service or its turn."""
    return not heartbeat.has_begun and heartbeat.state == "running" and heartbeat.sample.doing == "other"
