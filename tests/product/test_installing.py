"""In a new environment outside the checkout."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from support.commands import CHECKOUT

pytestmark = [pytest.mark.slow, pytest.mark.cold]


def test_a_wheel_and_a_git_url_install_without_torch_and_do_the_main_job(project):
    def call(*command):
        result = project.call(command, env={"PYTHONPATH": ""})
        assert result.returncode == 0, result.stderr
        return result.stdout

    source = project.path / "source"
    shutil.copytree(CHECKOUT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
    ):
        call("git", "-C", source, *step)
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+{source.as_uri()}")
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        "env/bin/python",
        "install",
        "--no-compile",
        *project.path.glob("*.whl"),
    )
    (packages,) = project.path.glob("env/lib/*/site-packages")
    assert (packages / "relight/py.typed").exists()
    assert not list(packages.glob("torch*"))
    assert "torch" in project.call(["env/bin/relight", "doctor"], env={"PYTHONPATH": ""}).stdout

    (packages / "users_own_torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    shutil.copytree(packages / "relight/cli/demo_scripts", project.path, dirs_exist_ok=True)
    result = project.call(["env/bin/relight", "run", "train.py"], env={"PYTHONPATH": ""})
    assert "pos_emb, an Embedding(55, 32), got index 60" in result.stderr
    call("env/bin/relight", "report", "--html", "report.html")
    assert "Embedding(55, 32)" in (project.path / "report.html").read_text()
