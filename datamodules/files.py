"""From what the user typed to data files on this machine."""

import re
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub

from omni.datamodules.tables import SUFFIXES
from omni.modules.errors import OmniError, first_line, require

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
        raise OmniError(
            f"{path} is neither a local path nor a data set that the Hugging Face hub serves to this machine. "
            f"Offline, fetch it elsewhere with `hf download --repo-type dataset {path} --local-dir DIR` and give DIR."
            f"\n({first_line(error)})"
        ) from error


def data_files(location: Path, split: str | None, default_split: str) -> list[Path]:
    """The file, or the shards of one split of a folder. Nothing is guessed, lest held-out rows be trained on."""
    if location.is_file():
        require(location.suffix.lower() in SUFFIXES, f"{location}: a data file ends in one of {', '.join(SUFFIXES)}.")
        return [location]
    by_split = _files_by_split(location)
    require(by_split, f"{location} holds no data file ({', '.join(SUFFIXES)}). Give the file, or its own folder.")
    wanted = _SPLIT_ALIASES.get(split or default_split, split or default_split)
    if split is None and len(by_split) == 1:  # CLEVR's validation sets call their only split `train`
        (wanted,) = by_split
    require(
        wanted in by_split,
        f"{location} has no files for the split `{wanted}`, only for: {', '.join(by_split)}. Give one file, or set "
        "`split`.",
    )
    files = by_split[wanted]
    require(
        len({(file.parent, re.sub(r"\d+", "", file.name)) for file in files}) == 1,
        f"{location} holds several data files ({', '.join(str(file.relative_to(location)) for file in files[:4])}) "
        "that are not numbered shards of one. Give one file, or a mapping that names each.",
    )
    return files


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    by_split: dict[str, list[Path]] = {}
    for file in sorted([*folder.glob("*"), *folder.glob("data/**/*")]):
        if file.is_file() and file.suffix.lower() in SUFFIXES and file.name[0] != "." and file.name not in _NOT_DATA:
            found = _SPLIT.search(file.relative_to(folder).as_posix().lower())
            by_split.setdefault(_SPLIT_ALIASES.get(found[1], found[1]) if found else "unnamed", []).append(file)
    return by_split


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
