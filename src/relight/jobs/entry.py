"""The file that a job gives to python. By path: with -m, a file in the working directory could stand in for a module.

entry.py head JOB [LAUNCHER...] -- ARGUMENTS...    once for the job; ARGUMENTS are those of `relight run`
entry.py prepare JOB | train JOB                   once on each node
entry.py shell JOB COMMAND_AS_JSON                 on one node
entry.py checkup GPUS | relight ARGUMENTS...       in the job's own environment
"""

import sys

# Queued scripts hold these words and this file's path, so neither may change.
_MODULES = {"head": "controller", "prepare": "prepare", "train": "node_agent", "shell": "shell", "checkup": "preflight"}

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # This file's folder.

    import importlib
    import runpy

    role = sys.argv.pop(1)
    if role == "relight":
        runpy.run_module("relight", run_name="__main__", alter_sys=True)
    else:
        sys.exit(importlib.import_module(f"relight.jobs.runner.{_MODULES[role]}").main(sys.argv[1:]))
