"""Finding the state that a script resumes from."""

import shlex
from collections.abc import Callable
from contextlib import suppress

from relight.record.checkpoint.handover import offered_slots, wait_for_earlier_writers
from relight.record.checkpoint.manifest import POSITION, Checkpoint, list_checkpoints, resumable_step
from relight.record.config import Program
from relight.record.events.reader import read_run_state, run_state_if_readable
from relight.record.folder import RunFolder, runs_at
from relight.record.rank_info import RankInfo
from relight.record.shm import SharedMemory
from relight.state.checkpoint_reader import CheckpointReader
from relight.state.provider import DeclaredState
from relight.state.serialize.objects import type_of
from relight.torch_utils import distributed
from relight.util.console import say, say_once
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.format import listed

Saved = Checkpoint | CheckpointReader
_MAX_RUNS_LOOKED_AT = 20


def newest_resumable(
    folder: RunFolder, memory: SharedMemory, is_wanted: Callable[[Saved], bool], rank_info: RankInfo | None = None
) -> CheckpointReader | None:
    """Return the newest wanted state with a position in the data, from a slot or from disk, or None if there is none.

    Raises RecordError if there are checkpoints and all are damaged: starting anew would replace them.
    """

    def suits(saved: Saved) -> bool:
        return POSITION in saved.entries and is_wanted(saved)

    try:
        if source := newest_state(folder, memory, suits, rank_info):
            return source
    except RecordError as problem:
        where = display_path(folder.path)
        raise RecordError(f"cannot resume {where}: {problem}. Name another folder to start anew.") from None
    if (checkpoints := list_checkpoints(folder)[0]) and not (rank_info and rank_info.rank):
        where = display_path(checkpoints[0].path)
        say(f"relight: {where} lacks the place in the data, so this run starts from the beginning.")
    return None


def newest_state(
    folder: RunFolder, memory: SharedMemory, suits: Callable[[Saved], bool], rank_info: RankInfo | None
) -> CheckpointReader | None:
    """Return the newest snapshot or intact checkpoint that suits, the same on all ranks.

    Raises RecordError if all are damaged.
    """
    peers = rank_info if rank_info and rank_info.size == distributed.world_size() > 1 else None
    in_memory = _in_memory(folder, memory, rank_info, peers)
    candidates = filter(suits, list_checkpoints(folder)[0])
    if in_memory and not (suits(in_memory) and all(each.created <= in_memory.created for each in candidates)):
        in_memory = None
    if peers and len(set(distributed.exchange("memory", str(in_memory and in_memory.created), peers.attempt))) > 1:
        in_memory = None
    if in_memory:
        return in_memory
    wait_for_disk(folder, rank_info)
    checkpoints, problems = list_checkpoints(folder)
    checkpoints = list(filter(suits, checkpoints))
    for checkpoint in _seen_by_all(folder, checkpoints, peers) if peers else checkpoints:
        if damage := _damage(checkpoint, peers):
            problems.append(damage)
            continue
        for problem in () if rank_info and rank_info.rank else problems:
            say(f"relight: passing over a checkpoint: {problem}")
        return CheckpointReader.of_checkpoint(checkpoint)
    if problems:
        raise RecordError("; ".join(problems))
    return None


def wait_for_disk(folder: RunFolder, rank_info: RankInfo | None) -> None:
    """Wait until the snapshot from before a restart is written, and say so if that has failed."""
    wait_for_earlier_writers(folder)
    unwritten = run_state_if_readable(folder).unwritten
    if unwritten and not (rank_info and rank_info.rank) and (step := resumable_step(folder)) < unwritten[0]:
        say_once(f"relight: {unwritten[1]} The training goes on from step {step}.")


def _in_memory(
    folder: RunFolder, memory: SharedMemory, rank_info: RankInfo | None, peers: RankInfo | None
) -> CheckpointReader | None:
    """Return the newest snapshot in the trainer's own slots, or else the one that its predecessors have handed over.

    Ranks that have no process group yet could not agree on that one.
    """
    if rank_info is None and (slot := memory.newest_unlocked()):  # A writer may still be putting it on disk.
        return CheckpointReader.of_slot(slot)
    with offered_slots(folder) as slots, suppress(OSError):  # The address space may be limited.
        if len(slots) == (rank_info.size if rank_info else 1) and (peers or len(slots) == 1):
            return CheckpointReader.of_slots(slots, peers.rank if peers else 0)
    return None


def _seen_by_all(folder: RunFolder, checkpoints: list[Checkpoint], peers: RankInfo) -> list[Checkpoint]:
    """Return the checkpoints that every rank sees. A network file system may show a new one to some ranks first."""
    own = [str(read_run_state(folder).started), *(saved.path.name for saved in checkpoints)]
    seen = [text.split() for text in distributed.exchange("seen", " ".join(own), peers.attempt)]
    if any(names[0] != own[0] for names in seen):
        raise RecordError(
            f"the ranks do not all have {display_path(folder.path)} as their run folder, so no checkpoint "
            "could be completed. --dir or dir= has to name one on a file system that all nodes share"
        )
    return [saved for saved in checkpoints if all(saved.path.name in names for names in seen)]


def _damage(checkpoint: Checkpoint, peers: RankInfo | None) -> str:
    """Return what is wrong with the checkpoint, or "". Ranks share the reading, and reach one verdict."""
    found = ""
    try:
        for turn, name in enumerate(checkpoint.entries):
            checkpoint.verify(name, slice((peers.rank + turn) % peers.size, None, peers.size) if peers else slice(None))
    except RecordError as problem:
        found = str(problem)
    return max(distributed.exchange(checkpoint.path.name, found, peers.attempt)) if peers else found


def load_companions(source: CheckpointReader, left: list[str], state: DeclaredState) -> str | None:
    """Load the schedulers and scalers among the entries that the `Run` has `left`, and say what stays behind."""
    for named in state.companions() if left else ():
        alike = [name for name in left if name in source.entries and source.entries[name].type == type_of(named.obj)]
        if named.name in alike or len(alike) == 1:
            saved = named.name if named.name in alike else alike[0]
            source.load({saved: named.obj}, {saved: saved})
            left = [name for name in left if name != saved]
    return f"{listed(left)} could not be put back" if left else None


def mention_unfinished(program: Program, own: RunFolder) -> None:
    """Tell the user if the script's previous run is unfinished, and how to resume it."""
    if program.cwd is None:  # A notebook's runs never count as finished.
        return
    with suppress(RecordError):
        for run in [other for other in runs_at(own.path.parent)[:_MAX_RUNS_LOOKED_AT] if other != own]:
            run_state = read_run_state(run)
            if run_state.script and run_state.script.name == program.name and not run_state.live:
                steps = [saved.step for saved in list_checkpoints(run)[0] if saved.resumable]
                if run_state.outcome != "finished" and steps and steps[0]:
                    where = shlex.quote(display_path(run.path))
                    say(f"relight: starting anew. {where} is unfinished, at step {steps[0]}; --dir {where} resumes it.")
                return
