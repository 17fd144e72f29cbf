"""`python killed_clean.py N ARGS...` is `relight ARGS...`, killed just before its Nth deletion or rename."""

import itertools
import os
import signal
import sys
import tempfile

from relight.cli.main import main

if __name__ == "__main__":
    fatal, changes = int(sys.argv.pop(1)), itertools.count(1)

    def count(event, _arguments):
        if event in ("os.remove", "os.rmdir", "os.rename") and next(changes) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.dont_write_bytecode = True  # Writing it renames a file.
    tempfile.gettempdir()  # The first call deletes a file of its own.
    sys.addaudithook(count)
    main()
