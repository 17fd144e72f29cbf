"""Finding a process's place in the run once it trains: which rank it is, and which folder it writes to."""

import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from relight.record.command import Command
from relight.record.config import Program
from relight.record.events.reader import run_state_if_readable
from relight.record.events.writer import EventWriter, Role
from relight.record.folder import RunFolder
from relight.record.launchers import number_in, present_launcher
from relight.record.places import latest_trainings, release_place, take_named_place, take_place
from relight.record.rank_info import RankInfo, launch_named
from relight.supervisor.watchdog.watchdog import is_aborted
from relight.util.console import say

_SAVE_WAIT_S = 600.0
_GRACE_S = 5.0
_RANK_0_WAIT_S = 30.0
_POLL_S = 0.05
_LAST_WORD_S = 0.3  # for the launcher to learn first of the rank at fault, or of the signal


class Placement:
    """Decides where a process under `relight run` is recorded. Until it trains, it may be a launcher or a helper."""

    def __init__(self, command: Command, events: EventWriter) -> None:
        self.command, self._events = command, events
        self.is_placed = False

    def take(self, program: Program, path: Path | None = None) -> None:
        """Take the next place under the command, or the folder `path`. Raises OSError or RecordError."""
        events, command = self._events, self.command
        events.repair_folder()
        rank_info = events.rank_info if self.is_placed else self._rank_info()
        replayable = can_replay(program, rank_info)
        self.is_placed, left = True, events.folder if events.role is Role.FOLLOWED else None
        if path is None and rank_info and (first := self._command_of_rank_0(rank_info)) is not command:
            events.take_over_from(take_place(first, program, rank_info, is_own=False, can_replay=False))
            EventWriter(command.root).claimed(str(events.folder.path), "")
            return
        if path is None:
            is_own = events.role is Role.OWN
            events.take_over_from(take_place(command, program, rank_info, is_own=is_own, can_replay=replayable))
            return
        has_trained = left is not None and run_state_if_readable(left).steps
        events.take_over_from(take_named_place(command, program, rank_info, path, can_replay=replayable))
        if left and not has_trained:
            release_place(command, left)

    def stand_aside_if_launcher(self) -> None:
        """Make the supervisor's own process a bystander if it has not trained, and its descendants have a record."""
        if not self.is_placed and self._events.role is Role.OWN:
            trainings = run_state_if_readable(self._events.folder).trainings
            if trainings.has_followed or (trainings.asides and not self._events.rank_info):
                self._events.role = Role.BYSTANDER

    def wait_for_other_ranks(self, *, was_aborted: bool, all_are_stopping: bool) -> None:
        """Hold a followed rank that ends early until the others have saved: its exit makes the launcher kill them."""
        events = self._events
        if events.role is not Role.FOLLOWED or not events.rank_info:
            return
        deadline = time.monotonic() + (_SAVE_WAIT_S if all_are_stopping or is_aborted(events) else 0)
        while (run_state := run_state_if_readable(events.folder)).group and time.monotonic() < deadline:
            if all(rank.outcome for rank in run_state.group.ranks.values() if rank.joined):
                break
            time.sleep(_POLL_S)
        if was_aborted and run_state.group:
            for rank in run_state.group.left_early[:1]:
                if trainer := run_state.trainings.trainers.get(rank):
                    trainer.process.wait(_GRACE_S)
        if was_aborted or all_are_stopping:
            time.sleep(_LAST_WORD_S)

    def _rank_info(self) -> RankInfo | None:
        """Return this process's rank, from its process group or else from its launcher's variables."""
        from relight.torch_utils import distributed

        launcher, given = present_launcher(), self.command.rank_info
        of_launcher, in_group = RankInfo.given_by(launcher), distributed.rank_and_size()
        if in_group is None:
            is_task = launcher and launcher.starts_tasks and not sys.modules.keys() & set(launcher.libraries)
            found = None if is_task else given or of_launcher
            return None if found and self._has_living_trainer(found) else found
        for known in filter(None, (given, of_launcher)):
            if (known.rank, known.size) == in_group:
                return known
        rank, size = in_group
        return RankInfo(rank=rank, size=size, launch=launch_named(distributed.agree_on("launch", os.urandom(16).hex())))

    def _command_of_rank_0(self, rank_info: RankInfo) -> Command:
        """Return the command in whose folder the ranks meet. Each node may have a `relight run` of its own."""
        from relight.torch_utils import distributed

        command = self.command
        is_one_node = number_in("LOCAL_WORLD_SIZE") == rank_info.size
        if rank_info == command.rank_info or is_one_node or not distributed.rank_and_size():
            return command
        own = [str(command.root.path), run_state_if_readable(command.root).started]
        folder, started = first = json.loads(distributed.from_rank_0("folder", json.dumps(own), _RANK_0_WAIT_S))
        if first == own:
            return command
        if run_state_if_readable(RunFolder.at(folder)).started == started:
            return replace(command, folder=folder)
        why = f"it cannot see rank 0's run folder {folder}, so its failures and its shards are kept apart"
        EventWriter(command.root).gap(f"The place of rank {rank_info.rank}", why)
        say(f"relight: rank {rank_info.rank} is protected only in part: {why}.")
        return command

    def _has_living_trainer(self, rank_info: RankInfo) -> bool:
        """Return whether another process is that rank. This one has then only inherited its variables."""
        for run_state in map(run_state_if_readable, latest_trainings(self.command.root)):
            trainer, group = run_state.trainings.trainers.get(rank_info.rank), run_state.group
            is_same_attempt = group and (group.launch, group.attempt) == (rank_info.launch, rank_info.attempt)
            if is_same_attempt and trainer and trainer.process.pid != os.getpid() and trainer.process.runs_here():
                return True
        return False


def can_replay(program: Program, rank_info: RankInfo | None) -> bool:
    """Return whether running the script again would repeat this process. A replay is one process."""
    processes = sys.modules.get("multiprocessing.process")
    return program.cwd is not None and not rank_info and not (processes and processes.parent_process())
