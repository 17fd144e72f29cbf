"""Running the script as several ranks. Each attempt has a new torchrun, and node 0 decides whether there is another."""

import dataclasses
import itertools
import os
import signal
import time
from dataclasses import dataclass

from relight.incidents.incident import Outcome
from relight.record.checkpoint.handover import wait_for_last_snapshot
from relight.record.checkpoint.manifest import remove_unfinished
from relight.record.checkpoint.room import own_checkpoints
from relight.record.config import RunConfig
from relight.record.events.reader import RunState, read_run_state, run_state_if_readable
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.record.rank_info import RankInfo
from relight.report.text import ending_text
from relight.report.trainings import first_stops, last_saved_text
from relight.supervisor.exit import classify_exit, explain_failed_launch
from relight.supervisor.launchers.base import Attempt, fault_of
from relight.supervisor.launchers.conclusion import conclude
from relight.supervisor.spawn import Spawner
from relight.supervisor.watchdog.watchdog import EXIT_CODE_OF_A_HANG, abort
from relight.util.console import say
from relight.util.entrypoints import EntryPoint
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.signals import REQUESTS_TO_STOP

_FIRST_NODE_WAIT_S = 1800.0
_POLL_S = 0.2
_EXIT_WAIT_S = 60.0  # for a process or a node that has been told to stop


@dataclass(frozen=True, kw_only=True)
class Nodes:
    """The machines of a launch, and which of them this one is."""

    launch: str
    ranks_each: int
    count: int = 1
    own: int = 0
    master: str = "127.0.0.1"

    def first_rank(self, attempt: int) -> RankInfo:
        """Return the first rank of this node."""
        rank, size = self.own * self.ranks_each, self.count * self.ranks_each
        return RankInfo(rank=rank, size=size, launch=self.launch, attempt=attempt)

    def command(self, config: RunConfig, attempt: int, port: int = 0) -> list[str]:
        """Return the command that starts torchrun on this node."""
        config = dataclasses.replace(config, rank_info=self.first_rank(attempt), reports_itself=False)
        settings = (self.ranks_each, self.count, self.own, self.master, port)
        return [*EntryPoint.TORCHRUN.command(config.program.python), *map(str, settings), *config.arguments()]


class TorchrunLauncher:
    """Starts the ranks of node 0, and reads from the event log how the ranks of all nodes have ended."""

    def __init__(self, events: EventWriter, nodes: Nodes) -> None:
        self.spawner = Spawner(events.folder.output)
        self._events, self._nodes, self._attempts = events, nodes, itertools.count()

    def run_attempt(self, config: RunConfig) -> Attempt:
        events, first = self._events, self._nodes.first_rank(next(self._attempts))
        events.group_started(first.launch, first.attempt, first.size, supervised=True)
        status = self.spawner.run_launcher(self._nodes.command(config, first.attempt), config)
        events.move_to(events.folder.followed())
        if status.exit_code and -status.exit_code not in REQUESTS_TO_STOP:
            abort(EventWriter(events.folder, first))
        _wait_for_leftovers(events.folder)
        status.drain()
        run_state = run_state_if_readable(events.folder)
        outcome, exit_code = _classify_ranks(run_state, status.exit_code)
        if outcome == "failed" and status.exit_code and not run_state.stops:
            events.incident(explain_failed_launch(status, run_state.steps))
            run_state = run_state_if_readable(events.folder)
        has_fault = outcome == "failed" and exit_code and run_state.stops
        may_restart = config.resumes or not config.program.is_command  # A command may do more than train.
        fault = fault_of(events.folder, run_state) if has_fault and may_restart else None
        own = Attempt(outcome, exit_code, fault, wrap_up=lambda _: self._wrap_up(outcome, first.size))
        if len(run_state.trainings.places) <= 1 and run_state.trainings.trainers:
            return own
        status = dataclasses.replace(status, exit_code=exit_code)
        return conclude(events, config, status, told_to_stop=self.spawner.told_to_stop, own=own)

    def _wrap_up(self, outcome: Outcome, ranks: int) -> None:
        remove_unfinished(self._events.folder)
        run_state = run_state_if_readable(self._events.folder)
        checkpoint = next(iter(own_checkpoints(self._events.folder)), None)
        saved = last_saved_text(self._events.folder, run_state, checkpoint)
        if outcome == "failed" and run_state.stops:
            say("\n" + ending_text(first_stops(run_state), saved, ranks))
        elif outcome == "interrupted":
            say("\n".join(filter(None, [f"relight: stopped at step {run_state.steps}", saved])))


def follow_first_node(config: RunConfig, nodes: Nodes) -> int:
    """Start this node's ranks for each attempt that node 0 announces, and return the run's exit code.

    Raises RecordError if node 0 does not come, or is gone.
    """
    folder, attempt = RunFolder.at(config.folder), -1
    spawner = Spawner(folder.path / f"output-node-{nodes.own}.log")
    deadline = time.monotonic() + _FIRST_NODE_WAIT_S
    while not (spawner.told_to_stop and time.monotonic() > deadline):
        run_state = read_run_state(folder.followed())
        group = run_state.group if run_state.group and run_state.group.launch == nodes.launch else None
        if group and run_state.outcome:
            return run_state.exit_code or 0
        if group and group.port and group.attempt > attempt and not spawner.told_to_stop:
            if attempt := group.attempt:
                spawner.end_leftovers()
                config = config.for_restart(folder.path)
            spawner.run_launcher(nodes.command(config, attempt, group.port), config).drain()
            deadline = time.monotonic() + (_EXIT_WAIT_S if spawner.told_to_stop else _FIRST_NODE_WAIT_S)
        elif time.monotonic() > deadline or (attempt >= 0 and not run_state.live):
            raise RecordError(f"node 0 does not answer in {display_path(folder.path)}. All nodes must see that folder.")
        time.sleep(_POLL_S)
    return -signal.SIGTERM


def _wait_for_leftovers(folder: RunFolder) -> None:
    """Wait for the ranks and their last snapshot. No rank is left, unless torchrun or a rank's agent was killed."""
    for process in run_state_if_readable(folder).processes:
        if process.pid != os.getpid():
            process.wait(_EXIT_WAIT_S)
    wait_for_last_snapshot(folder)


def _classify_ranks(run_state: RunState, torchrun_exit_code: int) -> tuple[Outcome, int]:
    """Return the attempt's outcome, and the exit code of the rank that failed first."""
    group, stops = run_state.group, run_state.stops
    if group is None or (group.outcome is None and not stops):
        return classify_exit(torchrun_exit_code or 1, None), torchrun_exit_code or 1
    outcome = "failed" if stops else group.outcome or "failed"
    if stops and stops[0].ranks:
        return outcome, EXIT_CODE_OF_A_HANG
    in_order = [stop.rank for stop in stops[:1] if stop.rank is not None] + group.left_early
    codes = (group.ranks[rank].exit_code for rank in in_order)
    return outcome, next(filter(None, codes), 1 if torchrun_exit_code and outcome != "finished" else 0)
