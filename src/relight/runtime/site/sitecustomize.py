"""What each Python under `relight run` imports as it starts. Python 2 has to be able to run this file.

It installs relight's import hook, takes its own folder off the path, and imports the user's `sitecustomize`.
"""

import os
import sys

if sys.version_info >= (3, 10):  # noqa: UP036
    import _relight_finder

    _relight_finder.install()
else:
    import _relight_gap

    _relight_gap.record("it is Python {}.{}, and relight needs 3.10 or newer".format(*sys.version_info))

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
del sys.modules["sitecustomize"]
__import__("sitecustomize")  # If there is none, `site` passes over the error, as it does without relight.
