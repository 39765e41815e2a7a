"""A data set's files, in a folder or on the Hugging Face hub, where they can be chosen before they are downloaded."""

import glob
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import huggingface_hub
from fsspec.utils import glob_translate  # type: ignore[import-untyped]
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from omni.modules.errors import OmniError, first_line

CARD = "README.md"

Commits = dict[str, str]  # of hub repositories, by their names


class Folder:
    """A data set's files on this machine."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def glob(self, pattern: str) -> list[PurePosixPath]:
        paths = self.root.glob(re.sub(r"\*\*$", "**/*", pattern))
        return [PurePosixPath(path.relative_to(self.root).as_posix()) for path in paths if path.is_file()]

    def has(self, name: PurePosixPath) -> bool:
        """Whether this is one of the files. A name may come from a stranger's text, so none may leave the folder."""
        return not {"/", ".."} & set(name.parts) and bool(self.glob(glob.escape(str(name))))

    def fetch(self, names: Sequence[PurePosixPath], beside: Callable[[PurePosixPath], bool]) -> None:
        """Get these files, and those in and below their folder that `beside` accepts. Here there is nothing to do."""


class HubRepository(Folder):
    """One commit of a data set on the hub. `root` is its snapshot in the hub's cache, which also serves offline."""

    def __init__(self, name: str, commits: Commits) -> None:
        """Opens the commit that `commits` has for it, or else the latest, which it then adds there.

        Given a commit, the client asks the hub only for what the cache lacks.
        """
        self.name = name
        self._commit = commits.get(name)
        super().__init__(self._download([CARD]))
        self._commit = self.root.name
        commits[name] = self._commit
        try:
            tree = huggingface_hub.get_cached_repo_tree(name, repo_type="dataset", revision=self._commit)
            self._names = [PurePosixPath(file.path) for file in tree]
        except CachedRepoTreeNotFoundError:  # offline, with a cache that an older client filled
            self._names = super().glob("**")

    def __str__(self) -> str:
        return self.name

    def glob(self, pattern: str) -> list[PurePosixPath]:
        matches = re.compile(glob_translate(pattern)).match
        return [name for name in self._names if matches(str(name))]

    def fetch(self, names: Sequence[PurePosixPath], beside: Callable[[PurePosixPath], bool]) -> None:
        base = names[0].parent
        # By suffix, since the client would match each of 100,000 pictures against each of as many names.
        others = {
            f"{base / '*'}{name.suffix}" if name.suffix != ".zip" else glob.escape(str(name))
            for name in self._names
            if name.is_relative_to(base) and beside(name)
        }
        self.root = self._download([*(glob.escape(str(name)) for name in names), *others])

    def _download(self, patterns: list[str]) -> Path:
        try:
            folder = huggingface_hub.snapshot_download(
                self.name, repo_type="dataset", revision=self._commit, allow_patterns=patterns
            )
        except (OSError, ValueError) as error:
            raise OmniError(
                f"{self.name} is neither a local path nor a data set that the Hugging Face hub serves to this machine. "
                f"Offline, first run `omni prepare` on a machine that is online, or fetch it with `hf download "
                f"--repo-type dataset {self.name} --local-dir DIR` and give DIR.\n({first_line(error)})"
            ) from error
        return Path(folder)
