"""Notes on a set-up that are worth saying and leave its verdict alone."""

from collections.abc import Iterator

from relight.diagnose.doctor.facts import BUILD_TIME_VARIABLES, Environment, Torch
from relight.diagnose.doctor.findings import supports_of
from relight.diagnose.wheels.kernels import Support
from relight.diagnose.wheels.tables import dotted, numbers
from relight.util.format import counted

_SMALL_SHM_BYTES = 2**30


def notes_on(environment: Environment, needs_other_build: bool) -> tuple[str, ...]:
    return (*_needless_steps(environment, needs_other_build), *_gpus(environment), *_limits(environment))


def _needless_steps(environment: Environment, needs_other_build: bool) -> Iterator[str]:
    """Yield a note on each popular remedy in this set-up that does nothing for a prebuilt torch."""
    torch = environment.torch
    if torch is None:
        return
    for name in BUILD_TIME_VARIABLES:
        if name in environment.variables:
            yield f"{name} does nothing for a prebuilt torch: it counts only when torch or an extension is compiled."
    brings_its_own = torch.is_prebuilt and environment.host != "jetson"
    if needs_other_build and brings_its_own and environment.toolkit not in ((), torch.cuda):
        toolkit = dotted(environment.toolkit)
        yield f"The system's CUDA toolkit ({toolkit}) plays no part: torch brings its own, so do not reinstall it."


def _gpus(environment: Environment) -> Iterator[str]:
    torch = environment.torch or Torch()
    if environment.may_number_gpus_otherwise:
        yield "CUDA may number unlike GPUs otherwise than nvidia-smi does, unless CUDA_DEVICE_ORDER=PCI_BUS_ID is set."
    if environment.kernels_ran and any(supports_of(torch, gpu) == {Support.PTX} for gpu in environment.gpus):
        yield "The kernels ran from PTX, which the driver compiles at first use: expect slow starts."
    if torch.backend == "cuda" and environment.companions.get("torchvision", "").endswith("+cpu"):
        yield "torchvision is a CPU-only build: its own ops, such as nms, fail on the GPU."


def _limits(environment: Environment) -> Iterator[str]:
    limits = environment.limits
    remedy = "Enlarge it (docker run --shm-size=8g), or set num_workers=0."
    if limits.shm_bytes is not None and limits.shm_bytes < _SMALL_SHM_BYTES:
        yield f"/dev/shm holds {limits.shm_bytes >> 20} MiB, and DataLoader workers die when it fills. {remedy}"
    elif "shared-memory-full" in environment.symptoms:
        yield f"DataLoader workers ran out of space in /dev/shm. {remedy}"
    if not limits.cores:
        return
    allotted = counted(limits.cores, "allotted core")
    threads = numbers(environment.variables.get("OMP_NUM_THREADS", ""))
    if limits.workers and limits.workers > limits.cores:
        yield f"{limits.workers} DataLoader workers share {allotted}: lower num_workers, or ask for more cores."
    elif limits.machine_cores and limits.machine_cores > limits.cores:
        yield (
            f"os.cpu_count() says {limits.machine_cores}, but this process has {allotted}: "
            f"keep num_workers at {limits.cores} or below."
        )
    if threads and threads[0] > limits.cores:
        yield f"OMP_NUM_THREADS={threads[0]} starts more threads than the {allotted} can run."
