"""A real IPython kernel, driven as Jupyter drives it."""

import ast
import os
import re
import tempfile
import textwrap
from dataclasses import dataclass, field

import pytest

from support import SITE

# Only the check on a real card may lack it: the `dev` extra has it.
KernelManager = pytest.importorskip("jupyter_client").KernelManager

_DEADLINE_S = 180


@dataclass
class Cell:
    ok: bool = True
    stdout: str = ""
    stderr: str = ""
    error: str = ""  # "TypeName: message"
    traceback: str = ""
    shown: list = field(default_factory=list)


def kernel_environment(scratch, device):
    paths = [str(SITE)] if device == "sim" else []
    paths += [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    folders = {"IPYTHONDIR": f"{scratch}/ipython", "JUPYTER_RUNTIME_DIR": f"{scratch}/runtime"}
    return {**os.environ, **folders, "DEVICE": device, "PYTHONPATH": os.pathsep.join(paths)}


def local_kernel(scratch):
    """It listens on sockets in that folder, whose path has to be short, and on no port."""
    return KernelManager(transport="ipc", ip=f"{scratch}/kernel")


class Kernel:
    def __init__(self, folder, device):
        self.folder = folder
        self._scratch = tempfile.TemporaryDirectory()
        self.manager = local_kernel(self._scratch.name)
        self.manager.start_kernel(cwd=str(folder), env=kernel_environment(self._scratch.name, device))
        self._connect()

    def _connect(self):
        self._client = self.manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(_DEADLINE_S)

    def restart(self, now=False):
        self._client.stop_channels()
        self.manager.restart_kernel(now=now)
        self._connect()

    def close(self):
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._scratch.cleanup()

    def attempt(self, source, on_output=lambda cell: None):
        cell = Cell()

        def note(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
                on_output(cell)
            elif message["msg_type"] == "error":
                cell.error = f"{content['ename']}: {content['evalue']}"
                cell.traceback = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"]))
            elif "data" in content:
                cell.shown.append(content["data"])

        reply = self._client.execute_interactive(
            textwrap.dedent(source), output_hook=note, timeout=_DEADLINE_S, stop_on_error=False
        )
        cell.ok = reply["content"]["status"] == "ok"
        return cell

    def run(self, source):
        cell = self.attempt(source)
        assert cell.ok, cell.traceback + cell.stderr
        return cell

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))").stdout)
