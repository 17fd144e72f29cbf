import re
import shutil

import pytest

from relight.jobs.envs.image import unpack
from relight.jobs.envs.python_env import Runtime
from relight.jobs.index import find_job
from support.services.apptainer import Apptainer

pytestmark = [pytest.mark.slow, pytest.mark.cold]


@pytest.fixture(scope="session")
def built(network, tmp_path_factory):
    with network.entered():
        return Apptainer(tmp_path_factory.mktemp("apptainer"))


@pytest.fixture
def image(built, on_loopback, monkeypatch):
    for name, value in built.variables.items():
        monkeypatch.setenv(name, value)
    return built.image


def test_under_slurm_a_packed_image_outlasts_scancel_and_the_run_saves(jobs, project, slurm, image, capfd):
    project.write("""
        import time, torch, relight
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run = relight.Run(model=model, optimizer=optimizer)
        try:
            for x in run.batches(torch.utils.data.DataLoader(torch.ones(9999, 1))):
                model(x).sum().backward(); optimizer.step(); optimizer.zero_grad(); time.sleep(0.1)
        finally:
            time.sleep(0.5)
            import wave
            print("imported", wave.__file__, relight.__file__)
    """)
    job = jobs.submit("--on=slurm", "--gpus=0", "--container", image, "--dir=a,b:c", "train.py")
    jobs.wait_for_step(job, 2)
    slurm.call("scancel", job)
    status = jobs.wait_for_end(job, "interrupted")
    assert (status["incidents"], status["checkpoint"]["step"]) == ([], status["steps"])
    runtime, log = find_job(job).spec.runtime, jobs.log(job)
    assert re.search(rf"imported /usr/local/lib/python\S+/wave.py {runtime.overlay}/", log), log
    assert "WARNING" not in log
    unpack(runtime)
    assert not capfd.readouterr().err  # It is cached.


def test_an_image_that_cannot_be_unpacked_for_slurm_runs_as_it_is_with_a_warning(project, image, capfd):
    def runtime(image, folder):
        return Runtime(image=str(image), container_program=shutil.which("apptainer"), unpacked_image=str(folder))

    unpack(packed := runtime(image, project.path / project.write("", "file") / "unpacked"))
    assert "could not be unpacked: cannot write to" in capfd.readouterr().err
    assert project.call(packed.entered(["python3", "-c", "print(7)"], [], gpus=False)).stdout == "7\n"

    unpack(runtime(project.path / project.write("text", "damaged.sif"), project.path / "cache/unpacked"))
    assert "damaged.sif could not be unpacked" in capfd.readouterr().err
    assert not list((project.path / "cache").iterdir())
