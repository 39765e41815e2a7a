"""Reads from a reward's signature in which form it is written, and refuses one that leaves this open."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from inspect import Parameter
from typing import Any

from omni.datamodules.grading.forms.form import ANSWER, COLUMN_OR_ANSWER, ENVIRONMENTS, EPISODE, RESPONSE, Form, Kind
from omni.datamodules.grading.forms.second import SecondParameter
from omni.datamodules.grading.forms.usage import used_by, wrapped_by
from omni.datamodules.grading.names import CallableName
from omni.datamodules.grading.results import FACTORY_ADVICE
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.rewards.catalog import BUILT_IN
from omni.modules.errors import OmniError, require

_RESPONSES = ("response", "completion", "solution_str")
_BATCHES = ("completions", "completion_ids", "prompts", "solution_strs")
_CONTEXT = ("row", "messages", "prompt", "trainer_state", "data_source", "extra_info", "episode")
# A first parameter of one of these names is not meant to get one response.
_NO_RESPONSE = {
    *_CONTEXT,
    *("question", "query", "problem", "ground_truth", "gt", "gold", "reference", "expected", "label", "target"),
    *("responses", "outputs", "predictions", "texts", "queries", "samples", "batch", "reward_input", "reward_inputs"),
}
# A `**` parameter of one of these names is meant for options, and not for columns.
_OPTIONS = ("options", "opts", "opt", "o", "config", "cfg", "settings", "params")
# What each trainer passes by keyword, with Omni's name for it.
_KEYWORDS: dict[Kind, dict[str, str]] = {
    "trl": {"completions": RESPONSE}
    | {name: name for name in ("prompts", "completion_ids", "trainer_state", "log_metric", "log_extra")}
    | {ENVIRONMENTS: ENVIRONMENTS},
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
        self.function = function
        self.options = {*options, *(function.keywords if isinstance(function, partial) else ())}
        self.all = inspect.signature(function, follow_wrapped=False).parameters
        self.takes_args = any(each.kind is Parameter.VAR_POSITIONAL for each in self.all.values())
        self.kwargs = next((name for name, each in self.all.items() if each.kind is Parameter.VAR_KEYWORD), None)
        self.names_options = (self.kwargs or "").lower().strip("_") in _OPTIONS
        kinds = (*_BY_POSITION, Parameter.KEYWORD_ONLY)
        self.named = {name: each for name, each in self.all.items() if each.kind in kinds and name not in self.options}
        self.positional = [name for name, each in self.named.items() if each.kind in _BY_POSITION]
        self.required = [name for name, each in self.named.items() if each.default is Parameter.empty]
        by_keyword = {name: each for name, each in self.named.items() if each.kind is not Parameter.POSITIONAL_ONLY}
        self.unset = [name for name, each in by_keyword.items() if each.default is None]

    def first_of(self, names: Collection[str]) -> str | None:
        """Further back, a parameter with a default is an option, whatever its name."""
        return next((name for name in (*self.positional[:2], *self.required) if name in names), None)

    def leads_with(self, name: str) -> bool:
        return self.required[:1] == [name]


def _signature(function: Callable[..., Any], options: Collection[str]) -> _Signature:
    """That of the outermost decorator which does more than hand its arguments on, or else the function's own."""
    if (wrapped := wrapped_by(function)) is None:
        return _Signature(function, options)
    try:
        outer = _Signature(function, options)
    except ValueError:  # a decorator that is written in C, such as `functools.cache`
        return _signature(wrapped, options)
    if outer.named and not (outer.takes_args or outer.kwargs):
        return outer
    inner = _signature(wrapped, options)
    is_batch = bool(outer.first_of(_BATCHES))
    renamed = [] if is_batch else outer.positional[:2]  # those go by position
    adds_parameters = set(outer.required) - {*inner.all, *renamed}
    changes_form = outer.first_of((*_RESPONSES, *_BATCHES)) and is_batch != bool(inner.first_of(_BATCHES))
    return outer if adds_parameters or changes_form else inner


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
        signature = _signature(function, options)
    except (TypeError, ValueError) as error:
        raise OmniError(f"{what} has no signature that can be read. {_FORMS}") from error
    kind = _kind(signature)
    values = _our_values(signature, part) if kind == "omni" else _their_values(signature, kind)
    if kind is None or values is None:
        listed = str(inspect.Signature([Parameter(name, each.kind) for name, each in signature.all.items()]))
        advice = f"{FACTORY_ADVICE}. If it is the reward: {_FORMS}" if _may_be_factory(found, signature) else _FORMS
        raise OmniError(f"{what} takes {listed}, which does not say what gets the response. {advice}")
    _check_options(part, signature, options, kind)
    unset = [] if part.name in BUILT_IN else signature.unset  # with any other default, a parameter is an option
    fillable = signature.named if kind == "trl" else [*signature.required, *unset]
    reads, keys = used_by(signature.function, [*values], signature.kwargs)
    takes_all_columns = _takes_all_columns(signature, kind)
    return Form(
        kind,
        values,
        by_position=_by_position(signature, values, kind),
        required=signature.required,
        columns=[name for name in fillable if name not in values],
        second=_second(signature, values),
        takes_all_columns=takes_all_columns,
        parameters=sorted({*signature.named, *signature.options}),
        withheld=sorted(_withheld(signature, kind, keys) - {*values, *fillable}),
        may_forward=(kind == "omni" and takes_all_columns) or (kind == "verl" and signature.kwargs is not None),
        reads=reads,
        keys=keys,
        wants_conversations=_wants_conversations(signature),
    )


def _may_be_factory(found: Any, signature: _Signature) -> bool:
    if not inspect.isfunction(found) or not signature.named or signature.first_of((*_RESPONSES, *_BATCHES)):
        return False
    return not signature.required or found.__name__.startswith(("get_", "make_", "create_", "build_"))


def _takes_all_columns(signature: _Signature, kind: Kind) -> bool:
    if signature.kwargs is None or not signature.named:
        return False
    return kind == "trl" or (kind == "omni" and not (signature.names_options or signature.options))


def _withheld(signature: _Signature, kind: Kind, keys: Collection[str] | None) -> set[str]:
    """Beside `**kwargs`, a parameter with a default looks like a column. So does a key that its code looks up."""
    if kind != "omni" or signature.kwargs is None or signature.names_options:
        return set()
    looked_up = keys if keys and signature.options else ()
    return {*signature.named, *looked_up} - signature.options


def _second(signature: _Signature, values: Mapping[str, str]) -> SecondParameter | None:
    name = next((name for name in signature.named if values.get(name) == ANSWER), None)
    if name is None or name in (ANSWER, "ground_truth"):
        return None
    default = signature.named[name].default
    has_default = default is not Parameter.empty
    is_blank = default is None or (isinstance(default, str) and not default)
    return SecondParameter(name, has_default, is_setting=has_default and not is_blank)


def _kind(signature: _Signature) -> Kind | None:
    """None for a function that asks for one response and for a batch."""
    single = signature.first_of(_RESPONSES)
    batch = signature.first_of(_BATCHES) or (not single and signature.leads_with(ENVIRONMENTS))
    if batch and single:
        return None
    if batch:
        return "verl batch" if "solution_strs" in signature.named else "trl"
    has_verls_names = single == "solution_str" and signature.named.keys() & {"ground_truth", "data_source"}
    return "verl" if has_verls_names else "omni"


def _their_values(signature: _Signature, kind: Kind | None) -> dict[str, str] | None:
    if kind is None:
        return None
    passed = {name: value for name, value in _KEYWORDS[kind].items() if name not in signature.options}
    values = {name: value for name, value in passed.items() if name in signature.named or signature.kwargs}
    if kind == "verl":  # it may ask for what Omni's form offers, too
        asked = {*signature.required, *signature.unset, "row", "messages"} & signature.named.keys()
        values |= {name: name for name in (*_CONTEXT, ANSWER) if name in asked}
    return values if {RESPONSE, "completion_ids", ENVIRONMENTS} & {*values.values()} else None


def _our_values(signature: _Signature, part: RewardSettings) -> dict[str, str] | None:
    """By name where the names tell, and otherwise the response first and the answer second."""
    positional = signature.positional
    if signature.takes_args and not positional and isinstance(part.name, CallableName):
        return None  # a wrapper, which may hide any form. Named in a recipe, it is taken for one of ours.
    if signature.takes_args:
        positional = [*positional, *("*response", "*answer")[len(positional) :]]
    response = signature.first_of(_RESPONSES)
    if response is None and signature.leads_with(EPISODE):  # which holds the response, and stands in its place
        response = EPISODE
    if response is None and (len(positional) < 2 or positional[0] in _NO_RESPONSE):
        return None
    response = response or positional[0]
    following = positional[1] if positional[1:] and positional[0] == response else None
    answer = _answer(signature, response, following)
    asked = {*signature.required, *signature.unset, following, "row", "messages", "trainer_state"}
    context = [name for name in _CONTEXT if name in asked]
    values = {response: RESPONSE} | ({answer: ANSWER} if answer else {})
    if "ground_truth" in signature.unset:
        values.setdefault("ground_truth", COLUMN_OR_ANSWER if answer else ANSWER)
    return values | {name: name for name in context if name in signature.named}


def _answer(signature: _Signature, response: str, following: str | None) -> str | None:
    """The parameter that gets the answer."""
    if ANSWER in signature.named and response != ANSWER:
        return ANSWER
    if "ground_truth" in signature.required:
        return "ground_truth"
    return None if following in (*_CONTEXT, "question") else following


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
    passed = {RESPONSE, "row", "messages"} & signature.all.keys() | _KEYWORDS.get(kind, {}).keys() - {ENVIRONMENTS}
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
