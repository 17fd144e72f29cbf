"""What the supervisor does for the processes under its command while that runs.

It talks to them only through the run folder, since they may be on another node, and may outlive the command.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from relight.record.config import RunConfig
from relight.record.events.reader import ChangingRunState, run_state_if_readable, trainings_in
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.record.places import latest_trainings
from relight.supervisor.unfollowed import UnfollowedSearch
from relight.util.console import say
from relight.util.files import replace_file
from relight.util.signals import ORDERS_TO_STOP

_LOOK_EVERY_S = 2.0
_RANKS_WAIT_S = 30.0
_POLL_S = 0.02


class Descendants:
    """Tells the user of processes that relight cannot enter, and takes a request to stop to those that train."""

    def __init__(self, config: RunConfig, child: int) -> None:
        self._folder, self._child = RunFolder.at(config.folder), child
        self._speaks = config.rank_info is None or (config.reports_itself and not config.rank_info.rank)
        self._search, self._state = UnfollowedSearch(child), ChangingRunState()
        self._said = set(self._state.of(self._folder.followed()).trainings.gaps)  # in an earlier attempt
        self._requested: int | None = None

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Watch during the block, in a thread that inherits the caller's signal mask."""
        done = threading.Event()

        def watch() -> None:
            pause_s = _LOOK_EVERY_S
            while self._speaks and not done.wait(pause_s):
                pause_s = _LOOK_EVERY_S * (10 if self._look(search=True) else 1)

        (thread := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        if self._speaks:
            self._look(search=False)

    def ask_to_stop(self, number: int, then: Callable[[], None] | None) -> None:
        """Take a signal to the followed trainers, and call `then` to pass it on to the command.

        Where there are ranks, that waits until they have saved: a launcher answers the signal by killing them.
        """
        if number in ORDERS_TO_STOP:
            self.request_stop(number)
        if then and number in ORDERS_TO_STOP and self._has_running_ranks():
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            threading.Thread(target=self._after_ranks, args=(then,), daemon=True).start()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        elif then:
            then()

    def request_stop(self, number: int) -> None:
        """Have each followed trainer's watchdog send it the signal, unless it has had it. They may be on any node."""
        folder = self._folder.followed()
        if self._requested != number and run_state_if_readable(folder).trainings.has_followed:
            self._requested, request = number, f"{number} {time.time_ns()}"
            # Ranks that another node's command has started look only in their training's folder.
            for asked in {folder, *(each for each in trainings_in(folder) if run_state_if_readable(each).group)}:
                with contextlib.suppress(OSError):
                    replace_file(asked.stop_request, request)

    def _after_ranks(self, then: Callable[[], None]) -> None:
        deadline = time.monotonic() + _RANKS_WAIT_S
        while self._has_running_ranks() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        then()

    def _has_running_ranks(self) -> bool:
        """Return whether followed ranks have yet to end, other than those of which the child itself is one."""
        for run_state in map(run_state_if_readable, trainings_in(self._folder.followed())):
            trainers = run_state.trainings.trainers
            is_other = all(trainer.followed and trainer.process.pid != self._child for trainer in trainers.values())
            if run_state.group and is_other and any(not run_state.group.ranks[rank].outcome for rank in trainers):
                return True
        return False

    def _look(self, *, search: bool) -> bool:
        """Say what is not protected, and return whether a protected process trains. Beside one, others are helpers."""
        folder = self._folder.followed()
        latest = map(run_state_if_readable, latest_trainings(folder, self._state.of(folder)))
        trainers = (trainer for run_state in latest for trainer in run_state.trainings.trainers.values())
        if search and not (is_training := any(trainer.process.may_be_alive() for trainer in trainers)):
            for what, why in self._search.new_gaps():
                EventWriter(folder).gap(what, why, unsaid=True)
        for gap in self._state.of(folder).trainings.gaps:
            if gap.unsaid and gap not in self._said:
                self._said.add(gap)
                say(f"relight: {gap.what} runs unprotected: {gap.why}.")
        return search and is_training
