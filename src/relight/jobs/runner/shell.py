"""Runs a shell or a command on one node, in the job's folder and environment."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from relight.jobs.job import Job
from relight.jobs.runner.node import Node
from relight.util.console import say
from relight.util.errors import CommandError, reason

_NOT_FOUND = 127


def main(arguments: Sequence[str]) -> int:
    path, command = arguments[0], json.loads(arguments[1])
    node = Node(Job(Path(path)))
    # The user's own shell may not be in the image.
    command = command or ["/bin/bash" if node.job.spec.runtime.image else os.environ.get("SHELL") or "/bin/sh"]
    try:
        os.chdir(node.cwd)
        command = node.inside(command)
        os.execvpe(command[0], command, node.variables() | node.job.read_state().variables | {"PWD": node.cwd})
    except (OSError, CommandError) as error:
        say(f"relight: cannot run {command[0]} on {node.name}: {reason(error)}")
    return _NOT_FOUND
