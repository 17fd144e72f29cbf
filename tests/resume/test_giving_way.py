"""relight's memory and disk space give way to the script's."""

import json

import pytest

from support.commands import RELIGHT, confined
from support.private import saving_every

pytestmark = pytest.mark.slow

HEAD = """
import glob, os, resource, shutil, time, psutil, torch
from torch import nn
def slot_bytes():
    links = glob.glob("/proc/self/fd/*")
    return sum(os.stat(link).st_size for link in links if os.path.exists(link) and "relight-slot" in os.readlink(link))
def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
model = nn.Linear(1024, {mebibytes} * 256, bias=False)
optimizer = torch.optim.SGD(model.parameters())
def step():
    model(torch.ones(1024)).sum().backward()
    optimizer.step()
"""
SMALL_DISK = "mkdir disk; mount -t tmpfs -o size={}m disk disk"
ON_IT = ("run", "--dir", "disk/run", "--snapshot-every", "1", "train.py")


def test_the_slots_take_no_address_space_under_a_limit(project):
    project.write(f"""{HEAD.format(mebibytes=100)}
model(torch.ones(1024)).sum().backward()
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (260 << 20),) * 2)
for _ in range(3):
    optimizer.step()
print(len(torch.empty(200 << 20, dtype=torch.uint8)) >> 20, slot_bytes() >> 20, flush=True)
os.kill(os.getpid(), 9)
""")
    result = project.relight("run", "--snapshot-every", "1", "train.py")
    assert (result.stdout, project.report()["checkpoint"]["step"]) == ("200 200\n", 3), result.stderr


def test_the_slots_are_given_back_when_the_cgroup_fills_up(project):
    """The cgroup is a folder of plain files, mounted for this run alone."""
    for version, limit, usage in (("", "max", "current"), ("memory", "limit_in_bytes", "usage_in_bytes")):
        project.write(str(1000 << 20), f"cgroup/{version}/memory.{limit}")
        project.write("0", f"cgroup/{version}/memory.{usage}")
    project.write(f"""{HEAD.format(mebibytes=10)}
def use(mebibytes):
    for name in ("cgroup/memory.current", "cgroup/memory/memory.usage_in_bytes"):
        open("new", "w").write(str(mebibytes << 20))
        os.replace("new", name)
step(); step(); step()
print(slot_bytes() >> 20)
use(994)
wait_until(lambda: not slot_bytes())
print(os.listdir("run/checkpoints"))
step(); step()
""")
    mounts = "mount --bind cgroup /sys/fs/cgroup"
    result = confined(project, mounts, "run", "--dir", "run", "--snapshot-every", "1", "train.py")
    assert (result.returncode, result.stdout) == (0, "20\n['3']\n"), result.stderr
    assert "the host has run short of memory" in result.stderr


def test_no_checkpoint_is_written_where_the_scripts_own_would_not_fit_beside_it(project):
    project.write(f"""{HEAD.format(mebibytes=4)}
for _ in range(10):
    step()
    time.sleep(0.1)
open("disk/best", "wb").write(bytes(4 << 20))
open("disk/last", "wb").write(bytes(4 << 20))
""")
    result = confined(project, SMALL_DISK.format(10), *ON_IT, env=saving_every(0.05))
    assert result.returncode == 0, result.stderr


def test_checkpoints_are_deleted_for_a_save_of_the_scripts(project):
    project.write(f"""{HEAD.format(mebibytes=2)}
wait_until(lambda: step() or len(glob.glob("disk/run/checkpoints/[0-9]*")) == 2)
time.sleep(0.5)
torch.save({{"large": torch.ones(18 << 18)}}, "disk/own.pt")
""")
    result = confined(project, SMALL_DISK.format(20), *ON_IT, env=saving_every(0.05))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("end", ["raise KeyError", "os.kill(os.getpid(), 9)"])
def test_with_a_full_disk_the_last_save_goes_to_the_temporary_folder(end, project, tmp_path_factory):
    project.write(f"{HEAD.format(mebibytes=4)}step(); step()\n{end}")
    temporary, run = tmp_path_factory.mktemp("temporary"), " ".join([*RELIGHT, *ON_IT])
    result = confined(
        project,
        f"{SMALL_DISK.format(2)}; {run} || true",
        "report",
        "--json",
        "disk/run",
        env={"TMPDIR": str(temporary)},
    )
    (weights,) = temporary.rglob("model.safetensors")
    assert f"Copy {weights.parent}" in result.stderr
    assert json.loads(result.stdout)["checkpoint"]["step"] == 2
