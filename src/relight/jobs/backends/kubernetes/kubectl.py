"""Calls the user's kubectl, which has their login."""

import json
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from relight.util.errors import CommandError
from relight.util.secrets import known_secrets, scrubbed

Resource = dict[str, Any]  # an object of the API, as its JSON
_WAIT_S = 60  # With kubectl's own --request-timeout, it would no longer use a pod's service account.


@dataclass(frozen=True)
class Kubectl:
    """One namespace of one cluster. None stands for what the kubeconfig has chosen. Methods raise CommandError."""

    namespace: str | None = None
    context: str | None = None

    def command(self, *words: str) -> list[str]:
        chosen = [f"--{name}={value}" for name, value in vars(self).items() if value]
        return ["kubectl", *chosen, *words]

    def call(self, *words: str, given: str = "") -> str:
        """Run kubectl with `given` as its input, and return its output."""
        try:
            done = subprocess.run(self.command(*words), input=given.encode(), capture_output=True, timeout=_WAIT_S)
        except FileNotFoundError as error:
            raise CommandError("kubectl is not on the PATH. relight reaches Kubernetes through it.") from error
        except subprocess.TimeoutExpired as error:
            raise CommandError(f"kubectl gave no answer in {_WAIT_S} s") from error
        if done.returncode:
            lines = [line for line in os.fsdecode(done.stderr).splitlines() if not re.match(r"[EIW]\d{4} ", line)]
            said = (re.sub(r'^error: |error when creating "STDIN": ', "", line) for line in lines)
            raise CommandError(f"kubectl says: {scrubbed('; '.join(dict.fromkeys(said)), known_secrets())}")
        return done.stdout.decode(errors="replace")

    def get(self, kinds: str, *options: str) -> list[Resource]:
        """Return the objects that match, which may be none."""
        found = json.loads(self.call("get", kinds, *options, "--ignore-not-found", "--output=json") or '{"items": []}')
        return list(found.get("items", [found]))

    def create(self, resources: Sequence[Resource], *options: str) -> list[str]:
        """Create the objects, and return their uids."""
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": resources})
        return self.call(
            "create", "--filename=-", "--output=jsonpath={.metadata.uid} ", *options, given=listing
        ).split()

    def output_of(self, *words: str) -> Iterator[bytes]:
        """Yield what kubectl prints, as it comes and for however long. A failure ends it."""
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(self.command(*words), **pipes) as process:
            assert process.stdout
            try:
                yield from process.stdout
            finally:
                process.terminate()

    def current_context(self) -> str | None:
        """Return the context's name, or None where there is no kubeconfig, as in a pod."""
        return self.call("config", "view", "--output=jsonpath={.current-context}").strip() or None

    def usable_here(self) -> "Kubectl":
        """Drop a context that this machine's kubeconfig lacks: another machine may name the same cluster otherwise."""
        known = Kubectl().call("config", "get-contexts", "--output=name").split("\n") if self.context else []
        return self if self.context in known else Kubectl(self.namespace)
