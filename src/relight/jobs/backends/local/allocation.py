"""Gets a local job its GPUs, in the order of submission."""

from relight.jobs.backends.base import Allocation
from relight.jobs.backends.local import queue
from relight.jobs.backends.local.gpus import LocalGpu, usable_gpus, users_of
from relight.jobs.job import Job
from relight.util.errors import reason
from relight.util.format import counted, listed
from relight.util.locks import locked

_OTHER_PLACE = "XDG_STATE_HOME names another place."


class LocalAllocation(Allocation):
    """The `Allocation` of a local job."""

    def __init__(self, job: Job) -> None:
        self._job, self._wanted = job, job.spec.request.gpus
        self._usable = usable_gpus(job.spec.request.gpu_type)
        self._taken: list[LocalGpu] = []

    def acquire(self) -> str | None:
        if not self._wanted:
            return None
        try:
            with locked(queue.folder() / "lock"):
                return self._take()
        except OSError as error:
            return f"The queue in {queue.folder()} cannot be written: {reason(error)}. {_OTHER_PLACE}"

    def variables(self) -> dict[str, str]:
        if not self._usable:  # Another maker's GPUs obey this variable too, and are not shared out here.
            return {}
        selection = ",".join(gpu.selector for gpu in self._taken)
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": selection}

    def release(self) -> None:
        queue.leave(self._job)

    def _take(self) -> str | None:
        """Claim the GPUs, or return why the job has to wait."""
        others = [entry for entry in queue.entries() if entry.job != self._job]
        holders = {uuid: entry.job.id for entry in others if entry.is_claim for uuid in entry.gpus}
        users = users_of([gpu for gpu in self._usable if gpu.uuid not in holders])
        # First come, first served: a job that needs many GPUs would otherwise never find them all free.
        earlier = [
            entry for entry in others if not entry.is_claim and entry.job.spec.submitted < self._job.spec.submitted
        ]
        promised = {uuid: entry.job.id for entry in earlier for uuid in entry.gpus}
        unused = [gpu for gpu in self._usable if gpu.uuid not in holders and gpu not in users]
        free = [gpu for gpu in unused if gpu.uuid not in promised]
        if len(free) >= self._wanted:
            self._taken = free[: self._wanted]
            queue.enter(self._job, self._taken, is_claim=True)
            return None
        if len(unused) >= self._wanted:
            ahead = sorted({promised[gpu.uuid] for gpu in unused if gpu.uuid in promised})
            return f"It waits for its turn, behind {listed(ahead)}."
        busy = [
            f"GPU {gpu.selector} is used by "
            + (f"process {users[gpu]}" if gpu in users else f"job {holders[gpu.uuid]}")
            for gpu in self._usable
            if gpu not in unused
        ]
        return f"It waits for {counted(self._wanted, 'free GPU')}: {listed(busy) or 'the driver shows too few'}."
