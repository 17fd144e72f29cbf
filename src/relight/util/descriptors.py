"""File descriptors that relight keeps open inside the script's process, where the script may close them."""

import errno
import functools
import os
from collections.abc import Callable
from contextlib import suppress

from relight.util.linux import memfd_create

_HIGHEST = 1024  # `select` takes no more.
_OWN_NUMBERS = 64
FOLLOWED_MARK = "relight-followed"


def moved_up(number: int, wanted: int = 0) -> int:
    """Move a descriptor to a high number, which the script's own files are the last to get, and return that."""
    import fcntl  # Windows has none, and `relight --help` imports this module.

    limit = os.sysconf("SC_OPEN_MAX")
    lowest = wanted or (limit if 0 < limit < _HIGHEST else _HIGHEST) - _OWN_NUMBERS
    if number < lowest:
        with suppress(OSError):
            moved = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, lowest)
            os.close(number)
            return moved
    return number


class Descriptor:
    """An open file that is checked before each use. A number that the script has closed may now be its own file.

    `reopen` is called after the script has closed the descriptor, and with `follow_name` after it has deleted the file.
    """

    def __init__(self, number: int, reopen: Callable[[], int] | None = None, *, follow_name: bool = False) -> None:
        self._reopen, self._follow_name = reopen, follow_name
        self._take(moved_up(number))

    def fileno(self) -> int:
        """Return the number, which is good for the moment. Raises OSError if the file is lost."""
        if (status := self._status()) and (status.st_nlink or not self._follow_name):
            return self._number
        if self._reopen is None:
            raise OSError(errno.EBADF, "the script has closed one of relight's files")
        self.close()
        self._take(moved_up(self._reopen(), self._number))
        return self._number

    def size(self) -> int:
        """Return the file's size. Raises OSError if it is lost."""
        return (self._status() or os.fstat(self.fileno())).st_size

    def close(self) -> None:
        if self._status():
            os.close(self._number)

    def _take(self, number: int) -> None:
        status = os.fstat(number)
        self._number, self._identity = number, (status.st_dev, status.st_ino)

    def _status(self) -> os.stat_result | None:
        try:
            status = os.fstat(self._number)
        except OSError:
            return None
        return status if (status.st_dev, status.st_ino) == self._identity else None


@functools.cache
def mark_as_followed() -> None:
    """Show from outside that relight is in this process and its forks, by a file that it keeps open."""
    with suppress(OSError):
        moved_up(memfd_create(FOLLOWED_MARK))
