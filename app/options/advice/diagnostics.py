"""Short explanations of what people get wrong in recipes and flags."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from omni.app.options.advice import other_tools
from omni.app.run.records import Record, leaves
from omni.datamodules import DatasetSettings, RewardSettings
from omni.modules.errors import OmniError, require

PATH_OPTIONS = ("model.name_or_path", "trainer.default_root_dir", "ckpt_path")

_PATH_KEYS = ("train", "val", "path", "media_roots", *(option.rpartition(".")[2] for option in PATH_OPTIONS))
_DATASETS = ("data.train", "data.val")
_QUOTES = "In double quotes a backslash starts an escape. Write a path with / or in single quotes."

# Words that people try, and that resemble a wrong option or none.
_GUESSES = {
    "batch_size": "data.prompts_per_step",
    "dataset": "data.train",
    "epochs": "trainer.max_epochs",
    "gpus": "trainer.devices",
    "model_name": "model.name_or_path",
    "num_gpus": "trainer.devices",
    "optimizer": "model.optimizer.class_path",
    "steps": "trainer.max_steps",
}
_PARSERS_WORDS = {"class_path", "init_args", "dict_kwargs", "help"}  # which it takes below several groups
_MOST_LISTED = 40  # of wrong keys. A whole recipe of another tool has hundreds
_FLAG = re.compile(r"(--?)([A-Za-z_][^\s=]*)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"(\+{0,2})([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)  # as Hydra takes an option

_Key = tuple[str, ...]


class Given(NamedTuple):
    """A value that a stored configuration, a recipe or an argument gives."""

    key: _Key  # split at its dots, and without positions in lists
    value: Any
    place: str = ""  # the file, as the start of a message
    dashes: str | None = None  # what an argument has before its key


def check_recipes(arguments: Sequence[str]) -> None:
    """Refuse what the parser would misread in silence, or describe in its own terms."""
    for path in _recipes(arguments):
        data = path.read_bytes()
        try:
            root = yaml.compose(text := data.decode("utf-8"), yaml.SafeLoader)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise OmniError(f"{path} line {line} is not UTF-8. Save the file as UTF-8.") from error
        except yaml.YAMLError as error:
            raise OmniError(f"{path} {invalid_yaml(error, text)}") from error
        require(isinstance(root, yaml.MappingNode), f"{path} holds no settings. Write them as `key: value` lines.")
        _check_node(root, "", path, text, set())


def check_keys(arguments: Sequence[str], options: Collection[str], stored: Sequence[Record] = ()) -> None:
    """Raise for all keys, in a `stored` configuration, a recipe or a flag, that the parser's `options` lack."""
    groups = {option.rpartition(".")[0] for option in options}
    faults = (_fault(given, options, groups) for given in given_values(arguments, stored))
    if lines := list(dict.fromkeys(filter(None, faults))):
        more = [f"And {len(lines) - _MOST_LISTED} more. See {other_tools.PAGE}."] if lines[_MOST_LISTED:] else []
        raise OmniError("\n".join([*lines[:_MOST_LISTED], *more]))


def given_values(arguments: Sequence[str], stored: Sequence[Record] = ()) -> Iterator[Given]:
    """Yield each value of the `stored` configurations, the recipes and the flags, without knowing the options."""
    for config in stored:
        yield from (Given(key, value, "The run's config.yaml: ") for key, value in _values(config))
    for path in _recipes(arguments):
        yield from (Given(key, value, f"{path}: ") for key, value in _values(_loaded(path.read_text(encoding="utf-8"))))
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not (match := _FLAG.fullmatch(argument) or _ASSIGNMENT.fullmatch(argument)):
            continue
        dashes, name, text = match.groups()
        if text is None and name != "print_config" and remaining and not _FLAG.fullmatch(remaining[0]):
            text = remaining.pop(0)
        if f"{dashes}{name}" not in ("--config", "-c", "-h"):
            yield from (Given(key, value, dashes=dashes) for key, value in _values({name: _loaded(text or "")}))


def _recipes(arguments: Sequence[str]) -> list[Path]:
    """The recipe files among the arguments. A pipe is left out, because it can be read only once."""
    return [Path(value) for flag, value in pairwise(arguments) if flag in ("--config", "-c") and Path(value).is_file()]


def invalid_yaml(error: yaml.YAMLError, text: str) -> str:
    """Explain a YAML error, in words that follow the file's name."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return "is not a UTF-8 text of YAML. Save the file as UTF-8."
    problem = str(error.problem)
    remedy = "Check the indentation, quotes and brackets there and just above."
    if "escape" in problem:
        remedy = _QUOTES
    elif "'\\t'" in problem:
        remedy = "Indent with spaces, not tabs."
    elif (at := text.find("\N{NO-BREAK SPACE}", 0, error.problem_mark.index)) >= 0:
        line = text.count("\n", 0, at) + 1
        remedy = f"Line {line} has a no-break space, as text from a web page does. Type it anew."
    return f"line {error.problem_mark.line + 1} is not valid YAML: {problem}. {remedy}"


def _check_node(node: Any, name: str, path: Path, text: str, seen: set[int]) -> None:
    """Refuse a repeated key, a number that YAML reads as octal, and a path in which it has read an escape."""
    if id(node) in seen:  # an alias
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        names: set[str] = set()
        for key, value in node.value:
            line = key.start_mark.line + 1
            if (inner := str(key.value)) in names - {"<<"}:
                raise OmniError(f"{path} line {line} repeats `{inner}`, which would undo the first. Merge them.")
            names.add(inner)
            _check_node(value, inner, path, text, seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_node(item, name, path, text, seen)
    elif node.tag.endswith(":int") and re.fullmatch(r"[-+]?0+[1-7][0-7]+", node.value):
        raise OmniError(
            f"{path} line {node.start_mark.line + 1} has {node.value}, which YAML reads as {int(node.value, 8)}. "
            f"Write {int(node.value)}, or put a text in quotes."
        )
    elif name in _PATH_KEYS and node.style == '"' and not node.value.isprintable():
        written = text[node.start_mark.index : node.end_mark.index]
        require("\\" not in written, f"{path} line {node.start_mark.line + 1} has the path {written}. {_QUOTES}")


def _loaded(text: str) -> Any:
    with suppress(yaml.YAMLError, ValueError):
        return yaml.safe_load(text)
    return text


def _values(content: Any) -> Iterator[tuple[_Key, Any]]:
    for way, value in leaves(content, is_leaf=lambda key, _: len(key) > 8):  # an alias may lead in a circle
        key: _Key = ()
        for name in (name.rstrip("+") for name in way if isinstance(name, str)):
            key += (name,) if ".".join(key) in _DATASETS else tuple(name.split("."))  # a data set's name may hold a dot
        yield key, value


def _fault(given: Given, options: Collection[str], groups: Collection[str]) -> str | None:
    """What is wrong with a key, if anything is."""
    unknown = _unknown(given.key, options, groups)
    dashes = "" if given.dashes is None else "--"
    if unknown:
        wrong, candidates = unknown
        is_entry = candidates is not options
        foreign = None if is_entry else other_tools.find(wrong, options)
        wrong, advice = (foreign.name, foreign.advice(dashes)) if foreign else (wrong, _advice(*unknown, dashes))
        return f"{given.place}`{given.dashes or ''}{wrong}` is not an option. {advice}"
    if given.dashes not in (None, "--"):
        name = ".".join(given.key)
        foreign = other_tools.find(name, options)
        note = f" {foreign.row.note}" if foreign and foreign.row.omni == [name] else ""
        return f"`{given.dashes}{name}` needs two dashes. Write `--{name} VALUE`.{note}".rstrip()
    return None


def _unknown(key: _Key, options: Collection[str], groups: Collection[str]) -> tuple[str, Collection[str]] | None:
    """If the key is no option: the key up to its wrong part, and all that could stand in its place."""
    name = ".".join(key).partition(":")[0]  # as in `--trainer.logger:discard`
    if key[-1] == "$schema":  # for editors
        return None
    if _PARSERS_WORDS & set(key) and key[0] in groups and key[:2] != ("model", "optimizer"):
        return None
    # The parser does not list the keys of a data set or a reward. For a position in the key, the class that has them:
    entries: dict[int, Any] = {2: RewardSettings} if key[:2] == ("data", "rewards") else {}
    if ".".join(key[:2]) in _DATASETS:
        entries = {3: DatasetSettings} | ({4: RewardSettings} if key[3:4] == ("rewards",) else {})
    for position, entry in entries.items():
        known = [".".join((*key[:position], field.name)) for field in fields(entry)]
        if len(key) > position and (start := ".".join(key[: position + 1])) not in known:
            return start, known
    if name in groups or any(f"{name}.".startswith(f"{option}.") for option in options if option not in groups):
        return None
    return name, options


def _advice(wrong: str, candidates: Collection[str], dashes: str) -> str:
    """Suggest the option that was meant.

    The keys' last parts are compared first, because the groups before them are alike for many options, or are the
    very mistake. An option of another group must be more similar than one of the same.
    """
    group, _, last = re.sub(r"[\s-]", "_", wrong.lower()).rpartition(".")
    if _GUESSES.get(last) in candidates:
        return f"Did you mean `{dashes}{_GUESSES[last]}`?"
    ends = {candidate: candidate.rpartition(".")[2] for candidate in candidates}
    siblings = [candidate for candidate in candidates if candidate.rpartition(".")[0] == group]
    near, nearer = (difflib.get_close_matches(last, set(ends.values()), cutoff=cutoff) for cutoff in (0.7, 0.8))
    found = [name for name in candidates if ends[name] in (near if name in siblings else nearer)]
    found = found or [name for name in siblings if last in ends[name]]
    if best := difflib.get_close_matches(wrong, found, n=1, cutoff=0):
        return f"Did you mean `{dashes}{best[0]}`?"
    if (foreign := other_tools.find_similar(wrong)) and foreign.row.omni and foreign.row.omni[0] in candidates:
        return foreign.row.suggestion(dashes)
    if group and 0 < len(siblings) <= 16:
        return f"`{group}` has: {', '.join(ends[name] for name in siblings)}."
    if siblings and group:
        return f"`omni fit --help {group}` lists those of its group."
    return "`omni fit --help-all` lists every option."
