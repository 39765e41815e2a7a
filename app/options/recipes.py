"""Finding recipes by name, and finding the files that a run's own `config.yaml` names when it serves as one."""

import math
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

import yaml

from omni.app.run.folder import RunFolder
from omni.app.run.origin import as_seen_from_here, is_same_place, was_pointed_elsewhere
from omni.app.run.records import flatten, read_config
from omni.datamodules.tables.paths import repair_backslashes
from omni.modules.errors import OmniError

_RUN_FOLDER = "trainer.default_root_dir"


def shipped_recipes() -> dict[str, Path]:
    files = (file for file in resources.files("omni.configs").iterdir() if file.name.endswith(".yaml"))
    return {file.name: Path(str(file)) for file in sorted(files, key=lambda file: file.name)}


def describe_recipes() -> dict[str, str]:
    """What each shipped recipe is for, which the comment on its first line says."""
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        for name, path in shipped_recipes().items()
    }


def resolve_recipes(arguments: Sequence[str]) -> tuple[list[str], list[Path]]:
    """The arguments with a path after each `--config`, and those paths."""
    resolved: list[str] = []
    recipes: list[Path] = []
    for argument in arguments:
        if argument.startswith(("--config=", "-c=")):
            resolved.append("--config")
            argument = argument.partition("=")[2]
        if resolved[-1:] in (["--config"], ["-c"]):
            recipes.append(find_recipe(argument))
            argument = str(recipes[-1])
        resolved.append(argument)
    return resolved, recipes


def find_recipe(name: str) -> Path:
    """The file that `--config NAME` means. A file on disk beats a shipped recipe."""
    path = Path(repair_backslashes(name)).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = shipped_recipes()
    if found := shipped.get(name) or shipped.get(f"{name}.yaml"):
        return found
    raise OmniError(f"--config {name} is neither a file nor a shipped recipe ({', '.join(shipped)}).")


def with_found_paths(arguments: Sequence[str]) -> Iterator[str]:
    """The arguments, with flags after each run's configuration that correct the paths in it."""
    for flag, argument in zip(["", *arguments], arguments, strict=False):
        yield argument
        if flag in ("--config", "-c") and _is_of_a_run(file := Path(argument)):
            yield from _corrections(file)


def _corrections(file: Path) -> Iterator[str]:
    folder = RunFolder(file.parent)
    stored = read_config(file)
    before = flatten(stored)
    for key, value in flatten(as_seen_from_here(folder, stored)).items():
        if value != before[key]:
            text = yaml.safe_dump(value, default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf)
            yield f"--{key}={value if isinstance(value, str) else text}"
    is_edited = file == folder.config_file and was_pointed_elsewhere(folder, stored)
    if not is_edited and not is_same_place(str(before[_RUN_FOLDER]), folder.path):
        yield f"--{_RUN_FOLDER}={folder.path}"


def _is_of_a_run(file: Path) -> bool:
    folder = RunFolder(file.parent)
    has_trained = folder.metrics_file.exists() or folder.checkpoints_folder.exists()
    if not (has_trained and re.fullmatch(r"config(\.\d+)?\.yaml", file.name)):
        return False
    return {"format_version", _RUN_FOLDER} <= flatten(read_config(file)).keys()  # as no recipe has
