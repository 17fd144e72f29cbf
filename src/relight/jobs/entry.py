"""The file that a job gives to python. By path: with -m, a file in the working directory could stand in for a module.

entry.py head JOB [LAUNCHER...] -- ARGUMENTS...    once for the job; ARGUMENTS are those of `relight run`
entry.py prepare JOB | train JOB                   once on each node
entry.py shell JOB COMMAND_AS_JSON                 on one node
entry.py checkup GPUS | relight ARGUMENTS...       in the job's own environment
entry.py pod JOB -- ARGUMENTS...                   as the first process of each pod
entry.py pods JOB ROLE ...                         as the LAUNCHER in pod 0
"""

import os
import signal
import sys

# Queued scripts hold these words and this file's path, so neither may change.
_MODULES = {"head": "controller", "prepare": "prepare", "train": "node_agent", "shell": "shell", "checkup": "preflight"}
_MODULES.update(pod="pod", pods="pod_launcher")

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # This file's folder.
    if sys.argv[1] == "pod":  # A container's first process loses a signal for which it has no handler yet.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"relight needs Python 3.10 or newer, and the image has {sys.version.split()[0]}")
    _above = os.path.normpath(os.path.join(__file__, "..", "..", ".."))
    if os.path.exists(os.path.join(_above, "relight-libraries")):  # See envs/library_copy.py.
        sys.path.insert(0, _above)

    import importlib
    import runpy

    role = sys.argv.pop(1)
    if role == "relight":
        runpy.run_module("relight", run_name="__main__", alter_sys=True)
    else:
        sys.exit(importlib.import_module(f"relight.jobs.runner.{_MODULES[role]}").main(sys.argv[1:]))
