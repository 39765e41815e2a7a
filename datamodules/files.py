"""From what the user typed to data files on this machine."""

import re
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub

from omni.datamodules.tables import SUFFIXES
from omni.modules.errors import OmniError, require

_SPLIT = re.compile(r"(?:^|[/_.-])(train|validation|valid|val|dev|test)(?=[/_.-])")
_SPLIT_ALIASES = {"valid": "validation", "val": "validation", "dev": "validation"}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json")


def locate(path: str) -> Path:
    """A local file or folder. A hub data set is downloaded, and from there on is a folder like any other."""
    local = Path(path).expanduser()
    if local.exists():
        return local
    looks_local = local.suffix.lower() in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path)
    require(not looks_local, f"{path} does not exist (looked for {local.absolute()}). Check the path.")
    try:
        return Path(huggingface_hub.snapshot_download(path, repo_type="dataset"))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise OmniError(
            f"{path} is neither a local path nor a data set that the Hugging Face hub serves to this machine. "
            f"Offline, fetch it elsewhere with `hf download --repo-type dataset {path} --local-dir DIR` and give DIR."
            f"\n({cause})"
        ) from error


def data_files(location: Path, split: str | None, default_split: str) -> list[Path]:
    if location.is_file():
        require(location.suffix.lower() in SUFFIXES, f"{location}: a data file ends in one of {', '.join(SUFFIXES)}.")
        return [location]
    by_split: dict[str, list[Path]] = {}
    for file in _candidates(location):
        found = _SPLIT.search(file.relative_to(location).as_posix().lower())
        by_split.setdefault(_SPLIT_ALIASES.get(found[1], found[1]) if found else "train", []).append(file)
    require(by_split, f"{location} holds no data file ({', '.join(SUFFIXES)}). Give the file, or its own folder.")
    if split is None and len(by_split) == 1:  # CLEVR's validation sets call their only split `train`
        return next(iter(by_split.values()))
    wanted = split or default_split
    wanted = _SPLIT_ALIASES.get(wanted, wanted)
    require(
        wanted in by_split,
        f"{location} has no split `{wanted}`, only {', '.join(by_split)}. Give one file, or set `split`.",
    )
    return by_split[wanted]


def _candidates(folder: Path) -> Sequence[Path]:
    """The files of the first format present, in the folder or in its `data` folder."""
    files = sorted([*folder.glob("*"), *folder.glob("data/**/*")])
    files = [file for file in files if file.is_file() and file.name[0] != "." and file.name not in _NOT_DATA]
    for suffix in SUFFIXES:
        if found := [file for file in files if file.suffix.lower() == suffix]:
            return found
    return []


class MediaFolder:
    """Resolves the media paths of rows, which may come from strangers, within the folders that the user allows."""

    def __init__(self, base: Path, other_roots: Sequence[str] = ()) -> None:
        self.base = base
        self._roots = [root.resolve() for root in (base, *(Path(root).expanduser() for root in other_roots))]
        # A hub download is a tree of links into the `blobs` folder beside its `snapshots`.
        self._roots += [parent.parent / "blobs" for parent in self._roots[0].parents if parent.name == "snapshots"]

    def resolve(self, written: str) -> Path:
        require("://" not in written, f"{written} is a URL. Download it, and give its path.")
        path = (self.base / written.replace("\\", "/")).resolve()
        require(
            any(path.is_relative_to(root) for root in self._roots),
            f"{written} lies outside {self.base.absolute()}. To allow it, add its folder to data.media_roots.",
        )
        require(path.is_file(), f"{written} does not exist (looked for {path}). Paths are relative to the data file.")
        return path
