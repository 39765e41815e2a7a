"""Finding recipes by name."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from omni.datamodules.tables.paths import repair_backslashes
from omni.modules.errors import OmniError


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
