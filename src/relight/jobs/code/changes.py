"""Tells whether the code of a job that is not pinned has changed since it was submitted."""

import os
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from relight.jobs.code.project import project_files
from relight.record.config import Program
from relight.util.errors import CommandError
from relight.util.files import open_to_read

# Other files may well be the job's own output.
_SOURCES = (".py", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h")
_MAX_FILES = 2000
_MAX_FILE_BYTES = 1 << 20
_LISTING_WAIT_S = 5.0


@dataclass(frozen=True, kw_only=True)
class SourceFile:
    """A file as it was at submission. The field names are written to disk."""

    path: str
    modified_ns: int
    crc32: int

    @classmethod
    def read(cls, path: str) -> "SourceFile | None":
        with suppress(OSError, ValueError), open_to_read(Path(path), _MAX_FILE_BYTES) as file:
            return cls(path=path, modified_ns=os.fstat(file.fileno()).st_mtime_ns, crc32=zlib.crc32(file.read()))
        return None

    def has_changed(self) -> bool:
        with suppress(OSError, ValueError):
            if os.stat(self.path).st_mtime_ns == self.modified_ns:
                return False
        return (now := SourceFile.read(self.path)) is None or now.crc32 != self.crc32


def source_files(program: Program) -> list[SourceFile]:
    """Return the script, the sources and settings that its arguments name, and the project's, the nearest first."""
    cwd = Path(program.cwd or ".")
    named = (word.rpartition("=")[2] for word in program.words)
    paths = [cwd / program.name] if program.is_script else []
    paths += [cwd / word for word in named if word.endswith((*_SOURCES, ".json"))]
    with suppress(CommandError, OSError):
        root, files = project_files(cwd, _LISTING_WAIT_S)
        sources = [root / file for file in files if file.suffix in _SOURCES]
        paths += sorted(sources, key=lambda path: (not path.is_relative_to(cwd), len(path.parts)))[:_MAX_FILES]
    return list(filter(None, map(SourceFile.read, dict.fromkeys(map(os.path.abspath, paths)))))
