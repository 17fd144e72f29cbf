"""Ranks that another launcher has started find one run folder: the first to arrive makes it, and the others join."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path

from relight.record.checkpoint.manifest import remove_unfinished
from relight.record.config import Program
from relight.record.events.reader import RunState, read_run_state
from relight.record.events.writer import EventWriter
from relight.record.folder import RUNS, RunFolder, make_folder_of_runs, runs_at
from relight.record.rank_info import RankInfo
from relight.record.start import move_run, start_run, wait_for_earlier_attempt
from relight.util.errors import RecordError
from relight.util.file_times import modified_at
from relight.util.locks import locked_folder
from relight.util.process import ProcessId
from relight.util.timeouts import WRITER_WAIT_OF_NEW_RUN_S

_MAX_RUNS_SEARCHED = 20
_LATEST_ARRIVAL_S = 30.0


def start_or_join(program: Program, path: Path | None, rank_info: RankInfo | None) -> EventWriter:
    """Start a run, or join the one that another rank has started. Raises RecordError if the folder cannot be used."""
    if rank_info is None:
        return start_run(program, path)
    with ExitStack() as held:  # The ranks take turns.
        with suppress(OSError):  # `start_run` has the message for a folder that cannot be written.
            if path is None:
                make_folder_of_runs(RUNS)
            else:
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(locked_folder(path or RUNS, WRITER_WAIT_OF_NEW_RUN_S))
        folder, run_state = _find_run(rank_info, path)
        return join_group(folder or start_run(program, path).folder, run_state, rank_info, supervised=False)


def join_group(folder: RunFolder, run_state: RunState, rank_info: RankInfo, *, supervised: bool) -> EventWriter:
    """Record this rank, and the start of its attempt if it is the first to come. The caller keeps other ranks out."""
    is_restart = run_state.group is not None and run_state.group.attempt < rank_info.attempt
    if is_restart:
        wait_for_earlier_attempt(folder)
        remove_unfinished(folder)
        EventWriter(folder).restarted(None)
    if is_restart or not run_state.group:
        # A launch on a fixed port, as DeepSpeed's is, has the name of the one before, and would obey its abort.
        for stale in (folder.abort_mark(rank_info.attempt_name), *map(folder.heartbeat, range(rank_info.size))):
            with suppress(OSError):
                stale.unlink()
        EventWriter(folder).group_started(rank_info.launch, rank_info.attempt, rank_info.size, supervised=supervised)
    events = EventWriter(folder, rank_info)
    events.joined(ProcessId.current())
    return events


def move_together(events: EventWriter, program: Program, path: Path) -> None:
    """Move a run to the folder that its script has named. Raises RecordError if the ranks name different ones."""
    if events.rank_info is None:
        move_run(events, program, path)
        return
    with locked_folder(events.folder.path, WRITER_WAIT_OF_NEW_RUN_S):
        if events.folder.followed() == events.folder:
            move_run(EventWriter(events.folder), program, path)
    chosen = events.folder.followed()
    if chosen.path != path.resolve():
        raise RecordError(f"all ranks must name the same run folder, and {path} is not {chosen.path}")
    with suppress(OSError):  # The rank's agent goes on writing the log where it began.
        log = chosen.rank_output(events.rank)
        log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if events.folder.rank_output(events.rank).parent.exists() and not log.exists():
            log.symlink_to(events.folder.rank_output(events.rank))
    events.move_to(chosen)
    events.joined(ProcessId.current())


def _find_run(rank_info: RankInfo, path: Path | None) -> tuple[RunFolder | None, RunState]:
    """Return the folder and the state of the run that this rank's launch has started, if there is one."""
    with suppress(RecordError):
        for folder in runs_at(path)[:_MAX_RUNS_SEARCHED]:
            run_state = read_run_state(folder)
            group = run_state.group
            if group is None or group.launch != rank_info.launch or group.attempt > rank_info.attempt:
                continue
            # Two launches can look alike, but a rank joins each attempt only once, and not long after its end.
            is_open = run_state.live or time.time() - modified_at(folder.events) < _LATEST_ARRIVAL_S
            if group.attempt < rank_info.attempt or (is_open and not group.ranks[rank_info.rank].joined):
                return folder, run_state
    return None, RunState()
