"""Jobs as a user sees them, and scripts to submit."""

import json
import time
from contextlib import suppress

import psutil

from relight.jobs.client import JobClient
from relight.jobs.index import all_jobs, find_job
from relight.jobs.status import status_of
from relight.util.errors import CommandError
from support.commands import wait_until

# Without torch, so that it costs next to nothing. It ends once there is a file of the name in its first argument.
WAITING = """
    import os, sys, time
    print("waiting on GPUs", repr(os.environ.get("CUDA_VISIBLE_DEVICES")))
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    print("done")
"""

# It crawls until it has resumed, or is told to hurry. So whatever stops it does so in mid-epoch.
TRAINING = """
    import hashlib, os, pathlib, sys, time
    import torch, relight
    from torch.utils.data import DataLoader, DistributedSampler

    torch.manual_seed(0)
    data = torch.randn(240, 4)
    if "RELIGHT_DATA" in os.environ:
        data += sum(int(each.read_text()) for each in pathlib.Path(os.environ["RELIGHT_DATA"]).iterdir())
    model = bare = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if size > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    sampler = DistributedSampler(data, size, rank)
    run = relight.Run(model=model, optimizer=optimizer)
    crawling = run.step == 0 and "hurry" not in sys.argv
    print(f"rank {rank} begins at step {run.step} on {os.environ.get('SLURMD_NODENAME')}")
    print(f"rank {rank} has GPUs {os.environ.get('CUDA_VISIBLE_DEVICES')}")
    for epoch in run.epochs(2):
        sampler.set_epoch(epoch)
        for x in run.batches(DataLoader(data, 2, sampler=sampler)):
            optimizer.zero_grad()
            model(x).pow(2).mean().backward()
            optimizer.step()
            time.sleep(crawling)
    weights = str([each.tolist() for each in bare.parameters()])
    print(f"rank {rank} ends with weights {hashlib.sha256(weights.encode()).hexdigest()}")
"""
_POLL_S = 0.5


def head_of(job):
    """Return the process that a job's batch script has started."""
    own = ["head", str(find_job(job).path)]
    (head,) = [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[2:4] == own]
    return head


class Jobs:
    def __init__(self, project):
        self.project = project

    def call(self, *arguments, code=0, **options):
        result = self.project.relight("job", *arguments, **options)
        assert result.returncode == code, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    def submit(self, *arguments, **options):
        (job_id,) = self.call("submit", *arguments, **options).stdout.splitlines()
        return job_id

    def json(self, job_id):
        return json.loads(self.call("status", job_id, "--json").stdout)

    def log(self, job_id):
        return find_job(job_id).log.read_text()

    def wait(self, job_id, condition, what="the job gets there"):
        """On what `status --json` prints, read in this process: a command for each look would cost far more."""

        def look():
            status = status_of(find_job(job_id)).to_json()
            if condition(status):
                return status
            assert status["status"] in ("queued", "running"), f"{status}\n{self.log(job_id)}"
            return time.sleep(_POLL_S)

        return wait_until(look, what)

    def wait_for_step(self, job_id, step):
        return self.wait(job_id, lambda status: status["status"] == "running" and (status["steps"] or 0) >= step)

    def wait_for_log(self, job_id, words):
        return self.wait(job_id, lambda _: words in self.log(job_id), f"the log says {words!r}")

    def wait_for_reason(self, job_id, words):
        return self.wait(job_id, lambda status: words in (status["reason"] or ""), f"the reason is {words!r}")

    def wait_for_end(self, job_id, outcome):
        status = self.wait(job_id, lambda status: status["status"] not in ("queued", "running"), "the job ends")
        assert status["status"] == outcome, f"{status}\n{self.log(job_id)}"
        return status

    def end_local_ones(self):
        for job in all_jobs():
            if job.spec.on == "local" and status_of(job).is_active:
                with suppress(CommandError):
                    JobClient(job).cancel(lambda _: None, force=True)


def last_weights(output):
    return {line.split()[-1] for line in output.splitlines() if "ends with weights" in line}
