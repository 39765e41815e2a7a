"""From what the user typed to data files on this machine."""

import logging
import mimetypes
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from omni.datamodules.tables.paths import repair_backslashes
from omni.datamodules.tables.repositories import CARD, Commits, Folder, HubRepository
from omni.datamodules.tables.table import SUFFIXES, suffix
from omni.modules.errors import OmniError, first_line, require

log = logging.getLogger(__name__)

ARCHIVE = "images.zip"

_SPLITS = ("train", "validation", "valid", "val", "dev", "test")
_SPLIT_ALIASES = {"valid": "validation", "val": "validation", "dev": "validation"}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json")

_BySplit = dict[str, list[PurePosixPath]]


def could_be_hub_name(path: str) -> bool:
    """By its form alone. A local path of that name comes first."""
    return suffix(PurePosixPath(path)) not in SUFFIXES and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", path))


def data_files(
    path: str, subset: str | None, split: str | None, default_split: str, commits: Commits | None = None
) -> list[Path]:
    """The file, or the shards of one split. Nothing is guessed, lest held-out rows be trained on."""
    local = Path(repair_backslashes(path)).expanduser()
    if local.is_file():
        require(suffix(local) in SUFFIXES, f"{local}: a data file ends in one of {', '.join(SUFFIXES)}.")
        require(subset is None, f"{local} is one file, so it has no subset `{subset}`. Give the folder, or no subset.")
        require(split is None, f"{local} is one file, so it has no split `{split}`. Give the folder, or no split.")
        return [local]
    require(
        local.exists() or could_be_hub_name(path),
        f"{path} does not exist (looked for {local.absolute()}). Check the path.",
    )
    folder = Folder(local) if local.exists() else HubRepository(path, {} if commits is None else commits)
    config = _config(folder, subset)
    declared = _declared(folder, config)
    names = _one_split(folder, declared or _found(folder, config.get("data_dir"), split), split, default_split)
    require(
        declared or len({(name.parent, re.sub(r"\d+(-[0-9a-f]{16})?", "", name.name)) for name in names}) == 1,
        f"{folder} holds several data files ({', '.join(map(str, names[:4]))}) that are not numbered shards of one. "
        "Give one file, or a mapping that names each.",
    )
    if (total := re.search(r"\d-of-(\d+)", names[0].name)) and len(names) < int(total[1]):
        log.warning("%s holds only %d of %d shards.", folder, len(names), int(total[1]))
    folder.fetch(names, beside=_is_media)
    return [folder.root / name for name in names]


def _one_split(folder: Folder, by_split: _BySplit, split: str | None, default_split: str) -> list[PurePosixPath]:
    require(
        by_split,
        f"{folder} holds no data file ({', '.join(SUFFIXES)}). Give the file or its own folder, or set `subset`.",
    )
    wanted = _SPLIT_ALIASES.get(split or default_split, split or default_split)
    if split is None and len(by_split) == 1:  # CLEVR's validation sets call their only split `train`
        (wanted,) = by_split
    require(
        by_split.get(wanted),
        f"{folder} has no files for the split `{wanted}`, only for: "
        f"{', '.join(name for name in by_split if by_split[name]) or 'none'}. Give one file, or set `split`.",
    )
    return by_split[wanted]


def _config(folder: Folder, subset: str | None) -> dict[str, Any]:
    """The subset's entry under `configs` in the data set's card. Without a card, a subset is a sub-folder."""
    configs = {str(config.get("config_name", "default")): config for config in _card_configs(folder.root / CARD)}
    if not configs:
        return {"data_dir": subset}
    defaults = [name for name in configs if configs[name].get("default") or name == "default" or len(configs) == 1]
    name = subset or next(iter(defaults), "")
    missing = f"has no subset `{subset}`" if subset else "has several subsets"
    require(name in configs, f"{folder} {missing}. Set `subset` to one of: {', '.join(configs)}.")
    return configs[name]


def _card_configs(card: Path) -> list[dict[str, Any]]:
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    header = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
    try:
        metadata = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError as error:
        raise OmniError(f"The header of {card} is not YAML ({first_line(error)}). Mend it, or give a file.") from error
    configs = metadata.get("configs") if isinstance(metadata, dict) else None
    return [config for config in _listed(configs) if isinstance(config, dict)]


def _declared(folder: Folder, config: dict[str, Any]) -> _BySplit:
    """The splits that the card lists. One that was not downloaded stays, empty, so that no other stands in for it."""
    by_split: _BySplit = {}
    for item in _listed(config.get("data_files")):
        entry = item if isinstance(item, dict) else {"path": item}
        split = str(entry.get("split", "train"))
        patterns = [PurePosixPath(config.get("data_dir") or "", str(path)) for path in _listed(entry.get("path"))]
        by_split.setdefault(_SPLIT_ALIASES.get(split, split), []).extend(_matching(folder, patterns))
    return by_split


def _found(folder: Folder, directory: str | None, split: str | None) -> _BySplit:
    """The splits that file names tell apart."""
    base = PurePosixPath(directory or "")
    words = [split.lower(), *_SPLITS] if split else _SPLITS
    pattern = re.compile(rf"(?:^|[/_.-])({'|'.join(map(re.escape, words))})(?=[/_.-])")
    names = _matching(folder, [base / "*", base / "data/**"])
    by_split: _BySplit = {}
    for name in names or _matching(folder, [base / word / "*" for word in words]):
        found = pattern.search(str(name.relative_to(base)).lower())
        by_split.setdefault(_SPLIT_ALIASES.get(found[1], found[1]) if found else "unnamed", []).append(name)
    return by_split


def _matching(folder: Folder, patterns: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    inside = [pattern for pattern in patterns if pattern.parts and not {"/", ".."} & set(pattern.parts)]
    try:
        names = sorted({name for pattern in inside for name in folder.glob(str(pattern))})
    except ValueError as error:
        raise OmniError(f"Cannot match {inside[0]} in {folder} ({error}). Give the data file itself.") from error
    return [name for name in names if suffix(name) in SUFFIXES and name.name[0] != "." and name.name not in _NOT_DATA]


def _is_media(name: PurePosixPath) -> bool:
    kind = mimetypes.guess_type(name.name)[0] or ""
    unlisted = (".webp", ".mkv", ".flac", ".ogg", ".m4a")  # missing from Python's own table
    return name.name == ARCHIVE or kind.startswith(("image", "video", "audio")) or name.suffix.lower() in unlisted


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
