"""Switching protection on, for `relight run` and for `relight.protect()`. Imports no torch."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from relight.record.command import Command
from relight.record.config import RunConfig
from relight.record.events.writer import EventWriter
from relight.record.launchers import TORCHRUN
from relight.record.policy import DivergencePolicy, Policy, check_divergence_policy, check_policy
from relight.record.rank_info import RankInfo
from relight.record.rank_join import start_or_join
from relight.runtime.descendant import follow
from relight.runtime.own_program import own_program, running_ipython
from relight.runtime.process import ProtectedProcess
from relight.runtime.replay_mode import ReplayMode
from relight.runtime.script_mode import ScriptMode


def activate(
    events: EventWriter,
    config: RunConfig,
    ask_for_standby: Callable[[], None] | None = None,
    command: Command | None = None,
) -> ScriptMode:
    """Protect this process as a script. The hooks on torch follow as soon as it is imported."""
    mode = (ReplayMode if config.replay_of else ScriptMode)(events, config, ask_for_standby, command)
    mode.process.start()
    return mode


def protect_this_process(
    folder: str | os.PathLike[str] | None,
    policy: Policy | None,
    on_divergence: DivergencePolicy | None,
    *,
    for_run: bool = False,
) -> ProtectedProcess:
    """Switch protection on from inside the script, or change its settings if it is on already."""
    check_policy(policy)
    check_divergence_policy(on_divergence)
    path = None if folder is None else Path(folder)
    if follow() is None:
        _load_extension_in_ipython()
    if ProtectedProcess.active and for_run:
        ProtectedProcess.active.mode.before_run()
    process = ProtectedProcess.active
    if process is None:
        process = _activate_without_supervisor(path)
    else:
        process.mode.wake()
        if path is not None:
            process.move_to(path)
    if for_run:
        process.take_place()
    process.set_policies(policy, on_divergence)
    return process


def _activate_without_supervisor(path: Path | None) -> ProtectedProcess:
    program, rank_info = own_program(), _own_rank_info()
    events = start_or_join(program, path, rank_info)
    restarted = bool(rank_info and rank_info.attempt)
    folder = str(events.folder.path)
    mode = activate(events, RunConfig(program=program, folder=folder, folder_was_named=bool(path), restarted=restarted))
    mode.take_excepthook()
    mode.note_exit_codes()
    return mode.process


def _load_extension_in_ipython() -> None:
    """Use the extension in a notebook, where an error ends a cell and not the process."""
    if shell := running_ipython():
        shell.extension_manager.load_extension("relight")


def _own_rank_info() -> RankInfo | None:
    """Return this process's rank. Those that torch.multiprocessing spawns have no variables, only a process group."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return RankInfo.of_rank(dist.get_rank(), dist.get_world_size())
    return RankInfo.given_by(TORCHRUN)
