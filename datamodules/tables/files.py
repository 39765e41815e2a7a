"""From what the user typed to data files on this machine.

Which files a folder resolves to is a stored format, since a checkpoint counts their rows. That rules out
`get_data_patterns` and `resolve_pattern` of `datasets`. They cannot list a hub repository offline, and they choose
other files: they train on `Test.csv` beside `Train.csv`, and add `old/train.jsonl` to `train.jsonl`. `DatasetCard` and
`MetadataConfigs` refuse cards on which runs have begun.
"""

import logging
import mimetypes
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from datasets.data_files import sanitize_patterns
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from omni.datamodules.tables.doubts import SPLITS
from omni.datamodules.tables.paths import repair_backslashes
from omni.datamodules.tables.repositories import CARD, Commits, Folder, HubRepository
from omni.datamodules.tables.saved import SPLIT_LIST, STATE, saved_splits
from omni.datamodules.tables.table import ARROW, SUFFIXES, suffix
from omni.modules.errors import OmniError, first_line, require

log = logging.getLogger(__name__)

ARCHIVE = "images.zip"
SPLIT_ALIASES = {"valid": "validation", "val": "validation", "dev": "validation"}

_NOT_DATA = ("dataset_info.json", "dataset_infos.json", STATE, SPLIT_LIST)
_METADATA = "metadata.*"  # the rows of a folder of media, as `datasets` names them
# A shard's own number, with the hash that older shards have after it. The group is a number that all shards share:
# how many there are, or which version or copy they belong to.
_SHARD_NUMBER = re.compile(
    r"((?<![a-z])(?:of|v|ver|version|rev|draft|copy)[-_. ]?\d+(?:\.\d+)*|\(\d+\))(?:-[0-9a-f]{16})?"
    r"|\d+(?:-[0-9a-f]{16})?",
    re.IGNORECASE,
)

_Patterns = list[tuple[str, list[str]]]  # a split, and where its files are
_BySplit = dict[str, list[PurePosixPath]]


def could_be_hub_name(path: str) -> bool:
    """Whether it has the form OWNER/NAME. A local path of that name still comes first."""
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
    directory, patterns = _subset(folder, subset)

    def listed(suffixes: Collection[str]) -> _BySplit:
        return _declared(folder, directory, patterns, suffixes) or _found(folder, directory, split, suffixes)

    by_split = listed(set(SUFFIXES) - {ARROW})
    if not any(by_split.values()):  # beside other data files, Arrow files are a cache or a copy
        by_split = saved_splits(folder, directory) or listed({ARROW})
    if not by_split:
        raise OmniError(_without_data(folder, directory))
    names = _one_split(folder, by_split, split, default_split)
    unnumbered = {(name.parent, _SHARD_NUMBER.sub(r"\1", name.name)) for name in names}
    require(
        patterns or len(unnumbered) == 1,
        f"{folder} holds several data files ({', '.join(map(str, names[:4]))}) that are not numbered shards of one. "
        "Give one file, or a mapping that names each.",
    )
    if (total := re.search(r"\d-of-(\d+)", names[0].name)) and len(names) < int(total[1]):
        log.warning("%s holds only %d of %d shards.", folder, len(names), int(total[1]))
    folder.fetch(names, beside=_is_media)
    return [folder.root / name for name in names]


def _without_data(folder: Folder, directory: PurePosixPath) -> str:
    """What to tell the user of a folder in which no data file was found."""
    fault = f"{folder} holds no data file ({', '.join(SUFFIXES)})."
    names = (name for depth in ("*", "*/*", "*/*/*") for name in _glob(folder, [directory / depth]))
    if example := next((name for name in names if _is_media(name) and name.name != ARCHIVE), None):
        return (
            f"{fault} Media alone ask no question. Write {directory / 'metadata.csv'} there, with the header "
            f"`file_name,question,answer` and a line for each file, such as `{example.relative_to(directory)},"
            "What is this?,a cat`. If the rows lie deeper, give their file."
        )
    return f"{fault} Give the file or its own folder, or set `subset`."


def _one_split(folder: Folder, by_split: _BySplit, split: str | None, default_split: str) -> list[PurePosixPath]:
    asked = split or default_split
    meant = SPLIT_ALIASES.get(asked, asked)
    alike = (name for name in sorted(by_split, reverse=True) if SPLIT_ALIASES.get(name, name) == meant)
    wanted = asked if asked in by_split else next(alike, meant)  # `val` before `dev`
    if split is None and len(by_split) == 1:  # CLEVR's validation sets call their only split `train`
        (wanted,) = by_split
    require(
        by_split.get(wanted),
        f"{folder} has no files for the split `{wanted}`, only for: "
        f"{', '.join(name for name in by_split if by_split[name]) or 'none'}. Give one file, or set `split`.",
    )
    return by_split[wanted]


def _subset(folder: Folder, subset: str | None) -> tuple[PurePosixPath, _Patterns]:
    """Its folder, and the patterns that the data set's card lists by split. Without a card, it is a sub-folder."""
    try:
        configs = _card_configs(folder.root / CARD)
        if not configs:
            return PurePosixPath(subset or ""), []
        defaults = (name for name in configs if configs[name].get("default") or name == "default" or len(configs) == 1)
        name = subset or next(defaults, "")
        missing = f"has no subset `{subset}`" if subset else "has several subsets"
        require(name in configs, f"{folder} {missing}. Set `subset` to one of: {', '.join(configs)}.")
        patterns: _Patterns = []
        for item in _listed(configs[name].get("data_files")):  # singly: entries keep their order
            patterns += sanitize_patterns([{"split": "train"} | item if isinstance(item, dict) else item]).items()
        return PurePosixPath(configs[name].get("data_dir") or ""), patterns
    except (yaml.YAMLError, TypeError, ValueError) as error:
        fault = "is not YAML" if isinstance(error, yaml.YAMLError) else "is not as the hub wants it"
        card = folder.root / CARD
        raise OmniError(f"The header of {card} {fault} ({first_line(error)}). Mend it, or give a file.") from error


def _card_configs(card: Path) -> dict[str, dict[str, Any]]:
    """The subsets that a card describes, by name. Older cards list bare names, which say nothing about files."""
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    header = REGEX_YAML_BLOCK.match(text)
    fields = yaml.safe_load(header[2]) if header else None
    entries = _listed(fields.get("configs")) if isinstance(fields, dict) else []
    return {str(entry.get("config_name", "default")): entry for entry in entries if isinstance(entry, dict)}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _declared(folder: Folder, directory: PurePosixPath, patterns: _Patterns, suffixes: Collection[str]) -> _BySplit:
    """The splits that the card lists. One that was not downloaded stays, empty, so that no other stands in for it."""
    by_split: _BySplit = {}
    for split, paths in patterns:
        names = _matching(folder, [directory / str(path) for path in paths], suffixes)
        by_split.setdefault(SPLIT_ALIASES.get(split, split), []).extend(names)
    return by_split


def _found(folder: Folder, directory: PurePosixPath, split: str | None, suffixes: Collection[str]) -> _BySplit:
    """The splits that file names tell apart."""
    words = [split.lower(), *SPLITS] if split else SPLITS
    pattern = re.compile(rf"(?:^|[/_.-])({'|'.join(map(re.escape, words))})(?=[/_.-])")
    names = _matching(folder, [directory / "*", directory / "data/**"], suffixes)
    by_split: _BySplit = {}
    for name in names or _matching(folder, [directory / word / "*" for word in words], suffixes):
        found = pattern.search(str(name.relative_to(directory)).lower())
        by_split.setdefault(SPLIT_ALIASES.get(found[1], found[1]) if found else "unnamed", []).append(name)
    for name in [] if names else _matching(folder, [directory / "*" / _METADATA], suffixes):
        if name.parent.name not in words:  # a split of a folder of media may have any name
            word = name.parent.name.lower() if name.parent.name.lower() in words else name.parent.name
            by_split.setdefault(SPLIT_ALIASES.get(word, word), []).append(name)
    return by_split


def _matching(folder: Folder, patterns: Sequence[PurePosixPath], suffixes: Collection[str]) -> list[PurePosixPath]:
    """The data files that match, sorted by name."""
    return [name for name in _glob(folder, patterns) if suffix(name) in suffixes and name.name not in _NOT_DATA]


def _glob(folder: Folder, patterns: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    """A card is a stranger's text, so no pattern may leave the folder. Hidden files are left out."""
    inside = [pattern for pattern in patterns if pattern.parts and not {"/", ".."} & set(pattern.parts)]
    try:
        names = sorted({name for pattern in inside for name in folder.glob(str(pattern))})
    except ValueError as error:
        raise OmniError(f"Cannot match {inside[0]} in {folder} ({error}). Give the data file itself.") from error
    return [name for name in names if name.name[0] != "."]


def _is_media(name: PurePosixPath) -> bool:
    kind = mimetypes.guess_type(name.name)[0] or ""
    unlisted = (".webp", ".mkv", ".flac", ".ogg", ".m4a")  # missing from Python's own table
    return name.name == ARCHIVE or kind.startswith(("image", "video", "audio")) or name.suffix.lower() in unlisted
