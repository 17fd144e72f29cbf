"""`relight demo`."""

import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib import resources, util
from pathlib import Path

import click

from relight.cli.errors import CliError
from relight.util.files import display_path


@click.command()
def demo() -> None:
    """Show a bad batch, a rescue, a kill and a resume.

    It works in a new temporary folder, which it leaves for you to look at.

    \b
    Example:
      relight demo
    """
    if util.find_spec("torch") is None:
        raise CliError("the demo trains a model, and this Python has no torch. Install it with `pip install torch`.")
    folder = Path(tempfile.mkdtemp(prefix="relight-demo-"))
    with resources.as_file(resources.files("relight.cli") / "demo_scripts") as scripts:
        for script in scripts.glob("*.py"):
            shutil.copy(script, folder)

    def step(why: str, command: str, expected_code: int = 0) -> None:
        click.secho(f"\n# {why}\n$ {command}", bold=True)
        program, *arguments = shlex.split(command)
        prefix = [sys.executable, "-m", "relight"] if program == "relight" else [sys.executable]
        if (code := subprocess.call([*prefix, *arguments], cwd=folder)) != expected_code:
            raise click.ClickException(f"`{command}` ended with exit code {code}, and should have with {expected_code}")

    step("An ordinary script. One of its 1,200 captions is too long for the model.", "relight run train.py", 1)
    step("The run folder keeps the diagnosis.", "relight report")
    step("The weights were rescued.", "python check_weights.py")
    step("Until the data is fixed, the bad batch can be dropped.", "relight run --on-bad-batch skip train.py")
    step("Another ordinary script runs undisturbed.", "relight run two_epochs.py")
    step("Now it is killed with SIGKILL.", "relight run two_epochs.py --die", -signal.SIGKILL)
    step("It goes on, and ends with the same weights.", "relight resume")
    click.echo(f"\nThe scripts and their runs are in {display_path(folder)}")
