"""Runs the tests that ask for CUDA under coverage, and lists the CUDA-only and NCCL-only statements that none has run.

    PYTHONPATH=tests python -m support.cuda_host tests/cuda_coverage.py

Such a statement lies in one of `FILES`, or has one of `WORDS`, or lies in a function or a branch whose head has.
"""

import ast
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import coverage

CHECKOUT = Path(__file__).resolve().parents[1]
SOURCE = CHECKOUT / "src" / "relight"
TESTS = ["tests/cuda", "tests/guard/test_failing_gate.py", "tests/memory/test_oom_report.py"]
TESTS += ["tests/memory/test_summary.py::test_the_optimizer_counts"]
# The rest of the source only speaks of CUDA, or keeps a script off it, and `make test` runs that.
PACKAGES = ("attribution", "guard", "integrations", "loop", "memory", "microbatch", "runtime", "state", "torch_utils")
FILES = ("torch_utils/cuda.py", "torch_utils/devices.py", "runtime/graph_hooks.py", "runtime/stalled_device.py")
WORDS = re.compile(
    r"cuda\b|nccl|gloo|gpu_descriptors|let_go_of_gpus|_streams?\b|\bstall\b|update\.graph|graph\.(optimizers|has_)|"
    r"run_graph|captured|gradients_unseen|can_refill|_on_device\b|page_(un)?lock|replica_of|workspaces|hit_own_limit|"
    r"_in_pieces|_reusable|_tensor_settings|_device_for|recorded_collectives|unfinished_copy"
)
SETTINGS = "[run]\nsource = {source}\nparallel = true\npatch = _exit, subprocess\ndata_file = {folder}/coverage\n"


def cuda_only_lines(path):
    """Return the lines of the file that belong to such statements."""
    tree, lines = ast.parse(path.read_text()), set()
    if path.relative_to(SOURCE).as_posix() in FILES:
        return set(range(1, tree.body[-1].end_lineno + 1))
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=head):
                pass
            case ast.If(test=test) | ast.For(iter=test):
                head = ast.unparse(test)
            case ast.Import() | ast.ImportFrom():
                continue
            case ast.stmt() if not hasattr(node, "body"):
                head = ast.unparse(node)
            case _:
                continue
        if WORDS.search(head):
            lines.update(range(node.lineno, node.end_lineno + 1))
    return lines


def main():
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "settings")
        settings.write_text(SETTINGS.format(source=SOURCE, folder=folder))
        command = [sys.executable, "-m", "coverage", "run", f"--rcfile={settings}", "-m", "pytest", "-q", "-n2", *TESTS]
        variables = {"COLD_STARTS": "1", "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{SOURCE.parent}"}
        failed = subprocess.run(command, cwd=CHECKOUT, env=os.environ | variables).returncode
        measured = coverage.Coverage(config_file=settings)
        measured.combine()
        total, never_run = 0, []
        for path in sorted(path for package in PACKAGES for path in (SOURCE / package).rglob("*.py")):
            _, statements, _, missing, _ = measured.analysis2(str(path))
            lines, text = cuda_only_lines(path), path.read_text().splitlines()
            total += len(lines.intersection(statements))
            never_run += [f"{path.relative_to(CHECKOUT)}:{n}  {text[n - 1].strip()}" for n in missing if n in lines]
    print(f"{total - len(never_run)} of {total} such statements were run. These were not:", *never_run, sep="\n")
    return failed


if __name__ == "__main__":
    sys.exit(main())
