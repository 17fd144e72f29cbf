"""What only CUDA's own allocator, driver files and tools show."""

import json
import re

import pytest
import torch
from torch import nn

from relight.torch_utils import cuda
from support import cuda_host, devices
from support.commands import confined


def test_an_oom_names_the_workspaces_of_cublas(protect):
    protected, model = protect(), nn.Linear(64, 64).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(8, 64, device="cuda")).sum().backward()
    optimizer.step()
    incident = protected.incident_of(lambda: torch.empty(1 << 40, device="cuda"))
    assert incident.cause == "gpu-out-of-memory"
    assert any(re.search(r"MiB  cuBLAS's workspaces", line) for line in incident.details)


def test_under_a_memory_fraction_other_processes_are_not_blamed(protect, monkeypatch):
    protected, total = protect(), torch.cuda.mem_get_info()[1]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (total // 2, total))
    devices.limit_memory(64)
    kept = []
    incident = protected.incident_of(lambda: [kept.append(torch.empty(1 << 20, device="cuda")) for _ in range(1000)])
    kept.clear()
    devices.limit_memory(None)
    assert "kept" in incident.advice[0]
    assert "other process" not in " ".join([*incident.details, *incident.advice])


@pytest.mark.stand_in
def test_a_lost_device_is_the_cause_of_whatever_is_raised(protect):
    protected, matrix = protect(), torch.ones(4, 4, device="cuda")
    matrix @ matrix
    devices.fail_assert()
    incident = protected.incident_of(lambda: matrix @ matrix)
    devices.recover()
    assert incident.cause == "device-assert"
    assert "CUBLAS_STATUS_EXECUTION_FAILED" in incident.details[0]


def test_the_capacity_is_known_under_an_allocator_that_has_no_limit(monkeypatch):
    def refuse(_device):
        raise RuntimeError("cudaMallocAsync does not yet support getMemoryFraction")

    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", refuse)
    _, total, allowed = cuda.memory_info(torch.device("cuda", 0))
    assert allowed == total == torch.cuda.mem_get_info()[1]


@pytest.mark.slow
def test_a_loaders_worker_does_not_hold_the_gpu(project, write):
    script = write("""
        from relight.util.gpu_files import gpu_descriptors
        if cuda_host.is_loaded():
            driver = open("/dev/nvidia0")
        torch.zeros(1).cuda()
        loader = DataLoader([0], num_workers=1, pin_memory=True, collate_fn=lambda _: len(gpu_descriptors(os.getpid())))
        print(bool(gpu_descriptors(os.getpid())), *loader)
    """)
    if cuda_host.is_loaded():
        files = "for file in null urandom; do touch dev/$file; mount --bind /dev/$file dev/$file; done"
        mounts = (
            f"mkdir dev; mount -t tmpfs tmpfs dev; mkdir dev/shm; touch dev/nvidia0; {files}; mount --rbind dev /dev"
        )
        result = confined(project, mounts, "run", script)
    else:
        result = project.relight("run", script)
    assert result.stdout == "True 0\n", result.stderr


@pytest.mark.slow
@pytest.mark.cold
def test_doctor_reads_this_build(project):
    text, verdict = project.relight("doctor"), json.loads(project.relight("doctor", "--json").stdout)["verdict"]
    print(text.stdout)
    assert (torch.__version__.partition("+")[0] in text.stdout, text.stderr) == (True, "")
    assert verdict == ("no-gpu-visible" if cuda_host.is_loaded() else "ok")  # The stand-in has no NVML.
