"""Reads from a reward's signature in which form it is written, and refuses one that leaves this open."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from inspect import Parameter
from typing import Any

from omni.datamodules.grading.forms.form import ANSWER, RESPONSE, Form, Kind
from omni.datamodules.grading.forms.usage import used_by
from omni.datamodules.grading.names import CallableName
from omni.datamodules.grading.settings import RewardSettings
from omni.modules.errors import OmniError, require

_RESPONSES = ("response", "completion", "solution_str")
_BATCHES = ("completions", "completion_ids", "prompts", "solution_strs")
_CONTEXT = ("row", "messages", "prompt", "trainer_state", "data_source", "extra_info")
# A first parameter of one of these names is not meant to get one response.
_NO_RESPONSE = {
    *_CONTEXT,
    *("question", "query", "problem", "ground_truth", "gt", "gold", "reference", "expected", "label", "target"),
    *("responses", "outputs", "predictions", "texts", "queries", "samples", "batch", "reward_input", "reward_inputs"),
}
# What each trainer passes by keyword, with Omni's name for it.
_KEYWORDS: dict[Kind, dict[str, str]] = {
    "trl": {"completions": RESPONSE}
    | {name: name for name in ("prompts", "completion_ids", "trainer_state", "log_metric", "log_extra")},
    "verl": {"solution_str": RESPONSE} | {name: name for name in ("data_source", "ground_truth", "extra_info")},
    "verl batch": {"solution_strs": RESPONSE}
    | {f"{name}s": name for name in ("data_source", "ground_truth", "extra_info")},
}
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_FORMS = (
    "It must take `response` and `answer`; or `completions` and `**kwargs`, as in TRL; or `data_source`, "
    "`solution_str`, `ground_truth` and `extra_info`, as in verl. Rename its parameters, or wrap it in such a function."
)


class _Signature:
    """The parameters of a reward that its options leave to be filled."""

    def __init__(self, function: Callable[..., Any], options: Collection[str]) -> None:
        self.options = {*options, *(function.keywords if isinstance(function, partial) else ())}
        self.all = inspect.signature(function).parameters
        self.takes_args = any(each.kind is Parameter.VAR_POSITIONAL for each in self.all.values())
        self.kwargs = next((name for name, each in self.all.items() if each.kind is Parameter.VAR_KEYWORD), None)
        kinds = (*_BY_POSITION, Parameter.KEYWORD_ONLY)
        self.named = {name: each for name, each in self.all.items() if each.kind in kinds and name not in self.options}
        self.positional = [name for name, each in self.named.items() if each.kind in _BY_POSITION]
        self.required = [name for name, each in self.named.items() if each.default is Parameter.empty]

    def first_of(self, names: Collection[str]) -> str | None:
        """Further back, a parameter with a default is an option, whatever its name."""
        return next((name for name in (*self.positional[:2], *self.required) if name in names), None)


def is_factory(part: RewardSettings, found: Any) -> bool:
    """Whether this is a function that makes the reward from the options, as TRL's `get_..._reward` do."""
    if not inspect.isfunction(found):
        return False
    signature = inspect.signature(found)
    parameters = list(signature.parameters.values())
    if signature.parameters.keys() & {*_RESPONSES, *_BATCHES}:
        return False
    if not parameters or "Callable" in str(signature.return_annotation):
        return True
    return parameters[0].name in part.options or isinstance(parameters[0].default, int | float)


def recognise(part: RewardSettings, found: Any, options: Mapping[str, Any]) -> Form:
    """The form of a function that is called with these `options`, or of a class's instances."""
    is_class = inspect.isclass(found)
    what = f"data.rewards: {'the `__call__` method of ' if is_class else ''}`{part.name}`"
    require(not is_class or any("__call__" in vars(base) for base in found.__mro__), f"{what} is missing. {_FORMS}")
    require(
        not hasattr(found, "save_pretrained"),
        f"data.rewards: `{part.name}` is a model. Give its folder, as in RewardSettings('reward_model', "
        "options={'name_or_path': FOLDER}), or call it in a function of `response` and `answer`.",
    )
    function = partial(found.__call__, None) if is_class else found
    try:
        signature = _Signature(function, options)
    except (TypeError, ValueError) as error:
        raise OmniError(f"{what} has no signature that can be read. {_FORMS}") from error
    kind = _kind(signature)
    values = _our_values(signature, part) if kind == "omni" else _their_values(signature, kind)
    if kind is None or values is None:
        listed = str(inspect.Signature([Parameter(name, each.kind) for name, each in signature.all.items()]))
        raise OmniError(f"{what} takes {listed}, which does not say what gets the response. {_FORMS}")
    _check_options(part, signature, options, kind)
    takes_optional = kind != "omni" or signature.kwargs is not None  # otherwise those are options
    columns = [name for name in (signature.named if takes_optional else signature.required) if name not in values]
    reads, keys = used_by(function, [*values], signature.kwargs)
    return Form(
        kind,
        values,
        by_position=_by_position(signature, values, kind),
        required=signature.required,
        columns=columns,
        takes_all_columns=signature.kwargs is not None and kind in ("omni", "trl") and bool(signature.named),
        options=signature.options,
        reads=reads,
        keys=keys,
        wants_conversations=_wants_conversations(signature),
    )


def _kind(signature: _Signature) -> Kind | None:
    """None for a function that asks for one response and for a batch."""
    single = signature.first_of(_RESPONSES)
    batch = signature.first_of(_BATCHES)
    if batch and single:
        return None
    if batch:
        return "verl batch" if "solution_strs" in signature.named else "trl"
    # verl itself could not call a function that lacks all of these.
    takes_verls = signature.kwargs is not None or signature.named.keys() & {"data_source", "extra_info"}
    has_verls_names = single == "solution_str" and signature.named.keys() & {"ground_truth", "data_source"}
    return "verl" if has_verls_names and takes_verls else "omni"


def _their_values(signature: _Signature, kind: Kind | None) -> dict[str, str] | None:
    if kind is None:
        return None
    passed = {name: value for name, value in _KEYWORDS[kind].items() if name not in signature.options}
    values = {name: value for name, value in passed.items() if name in signature.named or signature.kwargs}
    return values if {RESPONSE, "completion_ids"} & {*values.values()} else None


def _our_values(signature: _Signature, part: RewardSettings) -> dict[str, str] | None:
    """By name where the names tell, and otherwise the response first and the answer second."""
    positional = signature.positional
    if signature.takes_args and not positional and isinstance(part.name, CallableName):
        return None  # a wrapper, which may hide any form. Named in a recipe, it is taken for one of ours.
    if signature.takes_args:
        positional = [*positional, *("*response", "*answer")[len(positional) :]]
    response = signature.first_of(_RESPONSES)
    if response is None and (len(positional) < 2 or positional[0] in _NO_RESPONSE):
        return None
    response = response or positional[0]
    following = positional[1] if positional[1:] and positional[0] == response else None
    named = [name for name in (ANSWER, "ground_truth") if name != response and name in signature.required]
    answer = next(iter(named), None if following in (*_CONTEXT, "question") else following)
    asked = {*signature.required, following, "row", "messages", "trainer_state"}
    context = [name for name in _CONTEXT if name in asked]
    values = {response: RESPONSE} | ({answer: ANSWER} if answer else {})
    return values | {name: name for name in context if name in signature.named}


def _by_position(signature: _Signature, values: Mapping[str, str], kind: Kind) -> list[str]:
    """A decorator may have renamed the response and the answer, so in our form those go by position if they lead."""
    only = [name for name in signature.required if signature.all[name].kind is Parameter.POSITIONAL_ONLY]
    leading = []
    for name in (*signature.all, "*response", "*answer") if kind == "omni" else ():
        if values.get(name) in (RESPONSE, ANSWER) and (name in signature.positional or name not in signature.all):
            leading.append(name)
        elif name in signature.positional or name in signature.options:
            break
    return max(only, leading, key=len)


def _check_options(part: RewardSettings, signature: _Signature, options: Mapping[str, Any], kind: Kind) -> None:
    passed = {RESPONSE, "row", "messages"} & signature.all.keys() | _KEYWORDS.get(kind, {}).keys()
    clashing = " and ".join(f"`{name}`" for name in options if name in passed)
    require(not clashing, f"data.rewards: `{part.name}` gets {clashing} from Omni, and those cannot be options.")
    first = signature.positional[:2] if kind == "omni" else []
    known = [name for name in signature.all if name not in (*first, *passed) and name in (*signature.named, *options)]
    for name in options:
        require(
            signature.kwargs or name in known,
            f"data.rewards: the options do not fit `{part.name}`: got an unexpected keyword argument {name!r}. "
            f"Its options are: {', '.join(known) or 'none'}.",
        )


def _wants_conversations(signature: _Signature) -> bool | None:
    annotation = str(signature.all["completions"].annotation).lower() if "completions" in signature.all else ""
    if re.fullmatch(r"(typing\.)?list\[(typing\.)?list\[[^|]*", annotation):
        return True
    return False if re.fullmatch(r"(typing\.)?list\[str\]", annotation) else None
