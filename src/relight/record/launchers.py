"""What is known about the programs that start ranks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """How a launcher is called, what it tells its ranks, and how it passes their failure on."""

    programs: Sequence[str] = ()  # its commands and modules
    variables: tuple[str, str] | None = None  # those of a rank's number, and of the number of ranks
    needs: str | None = None  # a variable without which those two mean something else
    unless: str | None = None  # and one with which they do
    launch: Sequence[str] = ()  # variables that tell one launch from another, and are the same on all of its nodes
    # Whether it also starts unrelated tasks. These are ranks only if they share a process group, or use `libraries`.
    starts_tasks: bool = False
    libraries: Sequence[str] = ()
    errors: Sequence[str] = ()  # the exceptions that it raises when a process of its has failed
    stop_errors: Sequence[str] = ()  # those that it raises when a signal has told it to stop

    def rank_and_size(self) -> tuple[int, int] | None:
        """Return this process's rank and the number of ranks, if this launcher has started it as one of several."""
        if not self.variables or (self.needs and self.needs not in os.environ) or (self.unless or "") in os.environ:
            return None
        rank, size = map(number_in, self.variables)
        return None if rank is None or size is None or size < 2 or rank >= size else (rank, size)


_MPI = ("mpi4py.MPI", "horovod.torch")
TORCHRUN = Launcher(  # Accelerate's and DeepSpeed's launchers set the same variables.
    programs=("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"),
    variables=("RANK", "WORLD_SIZE"),
    needs="MASTER_PORT",
    launch=("TORCHELASTIC_RUN_ID", *_SLURM_STEP),
    errors=("ChildFailedError",),
    stop_errors=("SignalException",),
)
# Where one launcher runs inside another, the inner one comes first.
LAUNCHERS = (
    TORCHRUN,
    Launcher(  # Open MPI
        programs=("mpirun", "mpiexec"),
        variables=("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        launch=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
        starts_tasks=True,
        libraries=_MPI,
    ),
    Launcher(variables=("PMI_RANK", "PMI_SIZE"), launch=_SLURM_STEP, starts_tasks=True, libraries=_MPI),  # MPICH
    Launcher(
        programs=("srun",),
        variables=("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        unless="SLURM_PTY_PORT",  # An interactive shell is the only one of its tasks that runs.
        launch=_SLURM_STEP,
        starts_tasks=True,
        libraries=_MPI,
    ),
    # These ranks are known only by their process group: those of torch.multiprocessing, Lightning and `subprocess`.
    Launcher(errors=("ProcessRaisedException", "ProcessExitedException", "CalledProcessError", "BrokenProcessPool")),
)


def present_launcher() -> Launcher | None:
    """Return the launcher that has started this process as one of several, as far as its variables tell."""
    return next((launcher for launcher in LAUNCHERS if launcher.rank_and_size()), None)


def is_launcher(program: str) -> bool:
    return any(os.path.basename(program) in launcher.programs for launcher in LAUNCHERS)


def is_launchers_error(error_type: str | None) -> bool:
    return any(error_type in (*launcher.errors, *launcher.stop_errors) for launcher in LAUNCHERS)


def is_launchers_stop(error_type: str) -> bool:
    return any(error_type in launcher.stop_errors for launcher in LAUNCHERS)


def number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
