"""Finding recipes by name."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path


def shipped_recipes() -> dict[str, Path]:
    files = (file for file in resources.files("omni.configs").iterdir() if file.name.endswith(".yaml"))
    return {file.name: Path(str(file)) for file in sorted(files, key=lambda file: file.name)}


def describe_recipes() -> dict[str, str]:
    """Each recipe's first line is a comment that says what it is."""
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        for name, path in shipped_recipes().items()
    }


def resolve_recipes(arguments: Sequence[str]) -> tuple[list[str], list[Path]]:
    """The arguments with a path after each `--config`, and those paths. A file on disk beats a shipped recipe."""
    resolved: list[str] = []
    recipes: list[Path] = []
    for argument in arguments:
        if argument.startswith(("--config=", "-c=")):
            resolved.append("--config")
            argument = argument.partition("=")[2]
        if resolved[-1:] in (["--config"], ["-c"]):
            recipes.append(_find(argument))
            argument = str(recipes[-1])
        resolved.append(argument)
    return resolved, recipes


def _find(name: str) -> Path:
    path = Path(name if Path(name).exists() else name.replace("\\", "/")).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = shipped_recipes()
    if found := shipped.get(name) or shipped.get(f"{name}.yaml"):
        return found
    raise FileNotFoundError(f"--config {name} is neither a file nor a shipped recipe ({', '.join(shipped)}).")
