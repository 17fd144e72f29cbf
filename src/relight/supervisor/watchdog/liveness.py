"""Telling from outside whether one trainer is at work. A long evaluation, compile or download counts as work."""

import time

import psutil

from relight.record.events.writer import EventWriter, read_steps_passed
from relight.record.heartbeat import Heartbeat, StackSample
from relight.record.shm import SharedMemory
from relight.supervisor.watchdog.stack_client import StackClient
from relight.supervisor.watchdog.usage import ProcessUsage

TICK_S = 0.5
MIN_LEARNED_LIMIT_S = 30.0
_TIMES_THE_LONGEST_PAUSE = 10
# A process that computes on one line may be in a long call or in an endless loop, so it gets this many limits.
_PATIENCE_WITH_COMPUTING = 10
_BUSY_SHARE_OF_A_CORE = 0.1
_BUSY_BYTES_PER_S = 64 << 10  # Below this it may be a logger that reads /proc in the background.
_MAX_SAMPLE_GAP_S = 5.0
_SAMPLES_PER_LIMIT = 10


class LivenessProbe:
    """Measures how long a trainer has shown no sign of work, and learns from its pauses how long is too long."""

    def __init__(
        self,
        process: psutil.Process,
        stacks: StackClient,
        events: EventWriter,
        memory: SharedMemory,
        timeout_s: float | None,
    ) -> None:
        self._process, self._stacks, self._events, self._memory = process, stacks, events, memory
        self._timeout_s, self._looked = timeout_s, time.monotonic()
        self._progress, self._has_begun = self._read_progress(), False
        self._usage: ProcessUsage | None = None
        self._sample: StackSample | None = None
        # Since the last sign of work: all of the time, the time without computing, and the time of the last sample.
        self._unchanged_s = self._idle_s = self._sampled_s = 0.0
        self._quiet_s = self._longest_pause_s = 0.0

    @property
    def limit_s(self) -> float:
        """The quiet time that counts as a hang."""
        return self._timeout_s or max(MIN_LEARNED_LIMIT_S, _TIMES_THE_LONGEST_PAUSE * self._longest_pause_s)

    def look(self) -> Heartbeat:
        """Return the trainer's heartbeat. Call this every `TICK_S`; while steps are taken it reads two small files."""
        now = time.monotonic()
        # Time in which this process did not run, as after Ctrl-Z, is not held against the trainer.
        passed_s, self._looked = min(now - self._looked, 4 * TICK_S), now
        before, self._progress = self._progress, self._read_progress()
        if self._progress != before:
            self._note_work()
            self._has_begun |= any(self._progress)
            self._usage = self._sample = None
        else:
            self._look_closer(passed_s)
        return Heartbeat(
            rank=self._events.rank,
            state="stopped" if self._usage and self._usage.is_stopped else "running",
            steps=self._progress[0],
            has_begun=self._has_begun,
            quiet_s=self._quiet_s,
            limit_s=self.limit_s,
            sight=self._sample,
        )

    def _read_progress(self) -> tuple[int, dict[str, object]]:
        return read_steps_passed(self._events.folder, self._events.rank) or 0, self._memory.current_batch()

    def _note_work(self) -> None:
        if self._has_begun:
            self._longest_pause_s = max(self._longest_pause_s, self._quiet_s)
        self._unchanged_s = self._idle_s = self._sampled_s = self._quiet_s = 0.0

    def _look_closer(self, passed_s: float) -> None:
        """Look for signs of work in a trainer that has neither taken a step nor fetched a batch."""
        usage = ProcessUsage.of(self._process)
        before, self._usage = self._usage or usage, usage
        self._unchanged_s += passed_s
        doing = self._sample.doing if self._sample else "other"
        used_cpu = usage.cpu_s - before.cpu_s > _BUSY_SHARE_OF_A_CORE * passed_s
        computes = used_cpu or usage.status == psutil.STATUS_RUNNING
        # A rank that waits for a GPU in a collective spins.
        self._idle_s = 0.0 if computes and doing != "collective" else self._idle_s + passed_s
        if (
            usage.io_bytes - before.io_bytes > _BUSY_BYTES_PER_S * passed_s
            or (doing not in ("collective", "loader") and usage.main_io_bytes > before.main_io_bytes)
            or (doing == "receiving" and usage.main_wakeups > before.main_wakeups)
            or (doing == "compiling" and computes)
            or (not usage.is_stopped and self._stack_has_changed())
        ):
            self._note_work()
        self._quiet_s = max(min(self._idle_s, self._unchanged_s), self._unchanged_s / _PATIENCE_WITH_COMPUTING)

    def _stack_has_changed(self) -> bool:
        """Take a stack sample if one is due, and return whether it differs from the last."""
        gap_s = self.limit_s / (_SAMPLES_PER_LIMIT if self._sampled_s else 4)
        if self._unchanged_s - self._sampled_s < min(gap_s, _MAX_SAMPLE_GAP_S):
            return False
        self._sampled_s = self._unchanged_s
        before, self._sample = self._sample, self._stacks.ask()
        return before is not None and self._sample is not None and before.mark != self._sample.mark
