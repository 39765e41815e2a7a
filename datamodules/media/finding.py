"""From the name of a media file, as a row writes it, to the file."""

import os
import reprlib
import stat
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from omni.datamodules.media.sketches import sketch
from omni.datamodules.tables.paths import repair_backslashes
from omni.datamodules.tables.written import OwnPath
from omni.modules.errors import OmniError, require

UNSETTLED = ""  # the state of a file that could not be read, or that changed meanwhile. No later look finds it so.


class FileFinder:
    """Looks for files below some folders, and asks the file system every time."""

    def __init__(self, base: Path, roots: Sequence[Path], base_title: str = "the data file") -> None:
        """Relative names start at `base`. `roots` are the folders that files may lie in, without links."""
        self.base_title = base_title
        self.base = base
        self.roots = roots

    def find(self, written: str) -> Path:
        try:
            path = self._resolved(written)
            require(
                isinstance(written, OwnPath) or self._is_allowed(path),
                f"{written} lies outside {self.base.absolute()}. To allow it, add its folder to data.media_roots.",
            )
            exists = path.is_file()
        except (OSError, RuntimeError, ValueError) as error:  # too long, a loop of links, a null character
            cause = getattr(error, "strerror", error)
            raise OmniError(f"{reprlib.repr(written)} cannot be used as a path ({cause}). Correct it.") from error
        require(exists, f"{written} does not exist (looked for {path}). Paths are relative to {self.base_title}.")
        return path

    def size(self, file: Path) -> int:
        return file.stat().st_size

    def sketch(self, file: Path) -> bytes:
        return sketch(file)

    def _resolved(self, written: str) -> Path:
        return (self.base / repair_backslashes(written, self.base)).resolve()

    def _is_allowed(self, path: Path) -> bool:
        return any(path.is_relative_to(root) for root in self.roots)


class RecordingFinder(FileFinder):
    """Serves one pass over many rows. It looks at each file and folder once, and notes the state of each name.

    What the pass has found holds for as long as `state` gives the same for each of these names.
    """

    def __init__(self, plain: FileFinder) -> None:
        super().__init__(plain.base, plain.roots, plain.base_title)
        self.states: dict[str, str] = {}
        self._files: dict[str, Path] = {}
        self._sizes: dict[Path, int] = {}
        self._sketches: dict[Path, bytes] = {}
        self._folder = cache(self._allowed_folder)

    def find(self, written: str) -> Path:
        if isinstance(written, OwnPath):  # whose rows are never cached
            return super().find(written)
        if (file := self._files.get(written)) is not None:
            return file
        if found := self._plain_file(written):
            file = Path(found[0])
            self._sizes[file] = found[1].st_size
            self.states.setdefault(written, _state(*found))
        else:
            self.states.setdefault(written, self.state(written))
            file = super().find(written)
        self._files[written] = file
        return file

    def size(self, file: Path) -> int:
        return self._sizes.get(file) or super().size(file)

    def sketch(self, file: Path) -> bytes:
        if (known := self._sketches.get(file)) is not None:
            return known
        try:
            return self._sketches.setdefault(file, super().sketch(file))
        except OSError:  # which may pass without any change to the file
            self.states[str(file)] = UNSETTLED
            raise

    def state(self, written: str) -> str:
        """Changes if the file appears, vanishes or is edited, or if a link leads elsewhere. The file is not opened."""
        if found := self._plain_file(written):
            return _state(*found)
        try:
            path = self._resolved(written)
            return _state(str(path), path.stat())
        except (OSError, RuntimeError, ValueError) as error:
            return str(error)

    def _plain_file(self, written: str) -> tuple[str, os.stat_result] | None:
        """The usual case, in one system call: a file that is no link, in a folder that is allowed."""
        folder, slash, name = written.rpartition("/")
        try:
            if "\\" in written or (real := self._folder(folder + slash)) is None:
                return None
            status = os.lstat(real + name)
        except (OSError, RuntimeError, ValueError):
            return None
        return (real + name, status) if stat.S_ISREG(status.st_mode) else None

    def _allowed_folder(self, written: str) -> str | None:
        folder = self._resolved(written)
        return f"{folder}/" if self._is_allowed(folder) and folder.name else None


def _state(path: str, status: os.stat_result) -> str:
    return f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
