"""Recording that relight cannot run in this interpreter. Python 2 has to be able to run this file."""

import json
import os
import sys
import time


def record(why):  # type: (str) -> None
    """Append a `gap` event, which the supervisor tells the user of. This process's own output stays as it is."""
    event = {"event": "gap", "time": time.time(), "what": sys.executable, "why": why, "unsaid": True}
    try:
        folder = json.loads(os.environ["_RELIGHT_COMMAND"])["folder"]
        log = os.open(os.path.join(folder, "events.jsonl"), os.O_WRONLY | os.O_APPEND)
        os.write(log, json.dumps(event).encode() + b"\n")
        os.close(log)
    except (KeyError, OSError):
        pass
