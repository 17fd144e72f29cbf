"""Gets one node ready before any trains: the doctor's check, then staging."""

import json
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from relight.incidents.incident import Incident
from relight.jobs.job import Job, NodeState
from relight.jobs.runner.node import Node
from relight.jobs.runner.preflight import check_node
from relight.s3.location import Location
from relight.util.console import say
from relight.util.errors import CommandError, reason
from relight.util.files import display_path, replace_file
from relight.util.progress import ProgressLine
from relight.util.secrets import known_secrets, scrubbed

_QUOTED_CHARACTERS = 500


class Preparation:
    """Prepares one node, and reports to the controller through its `NodeState`."""

    def __init__(self, node: Node) -> None:
        self._node, self._job = node, node.job
        self._state = NodeState(name=node.name)
        self._log = ProgressLine()

    def run(self) -> bool:
        try:
            self._state.incident = self._check()
            if not self._state.incident:
                self._stage()
        except CommandError as error:
            self._state.incident = Incident(cause="exception", rank=None, summary=str(error)).to_json()
        self._state.activity = None
        self._job.write_node(self._node.index, self._state)
        return self._state.incident is None

    def _check(self) -> Any:
        self._progress("the doctor is checking the node")
        spec = self._job.spec
        try:
            found = self._check_in_job_environment() if spec.runtime.overlay else check_node(spec.request.gpus)
        except CommandError:
            raise
        except Exception as error:
            self._state.warnings = [f"The doctor's check failed ({reason(error)}), so the job went on without it."]
            return None
        self._state.warnings = found["warnings"]
        with suppress(OSError):
            replace_file(self._job.doctor(self._node.index), f"On {self._node.name}:\n{found['text']}\n")
            if self._node.index == 0:
                replace_file(self._job.packages, found["packages"])
        return found["incident"]

    def _check_in_job_environment(self) -> Any:
        spec = self._job.spec
        command = self._node.inside(spec.runtime.relight("checkup", str(spec.request.gpus)))
        try:
            done = subprocess.run(command, env=self._node.variables(), capture_output=True, errors="replace")
        except OSError as error:
            raise CommandError(f"The job's environment does not start: {command[0]}: {reason(error)}.") from error
        if done.returncode:
            said = scrubbed(done.stderr.strip(), known_secrets())[-_QUOTED_CHARACTERS:]
            raise CommandError(f"The job's environment does not start: {said}")
        return json.loads(done.stdout.splitlines()[-1])

    def _stage(self) -> None:
        url, folder = self._job.spec.stage, self._node.data_folder()
        if url and folder:
            try:
                location = Location.parse(url)
                from relight.s3.outages import outlasting_outages  # Needs the s3 extra, which `parse` has checked.
                from relight.s3.stage import stage

                verify = not self._job.spec.no_verify
                stats = outlasting_outages(
                    lambda: stage(location, folder, self._progress, verify=verify), self._progress
                )
            except CommandError as error:
                raise CommandError(f"Staging failed: {error}") from error
            say(f"relight: {url} is in {display_path(folder)} on {self._node.name}. {stats}.")

    def _progress(self, text: str, _share: float | None = None) -> None:
        self._log(f"{self._node.name}: {text}")
        self._state.activity = text
        self._job.write_node(self._node.index, self._state)


def main(arguments: Sequence[str]) -> int:
    return 0 if Preparation(Node(Job(Path(arguments[0])))).run() else 1
