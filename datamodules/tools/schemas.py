"""The schema that a model is shown for a tool, and whether a call's arguments fit it."""

import inspect
import json
import math
import re
import typing
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry

from omni.datamodules.tools.provider import Schema, ToolError
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Prompt

VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

_MESSAGE_CHARACTERS = 300
_MAPS_OF_SCHEMAS = ("properties", "$defs", "definitions")
_HOLDERS_OF_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_ADMIT_OTHER_KEYS = {"additionalProperties", "unevaluatedProperties", "$ref", "anyOf", "oneOf", "allOf"}


def function_schema(function: Callable[..., Any], name: str, hidden: Collection[str] = ()) -> Schema:
    """What transformers makes of a function, and so what TRL shows, without the `hidden` parameters.

    An `OmniError` says what the function lacks.
    """
    from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

    require(
        not (inspect.isgeneratorfunction(definition(function)) or inspect.isasyncgenfunction(definition(function))),
        "uses `yield`, but a call has one result. Use `return`, with a list for several parts.",
    )
    text = _docstring(function)
    require(text, "has no docstring. Write one that tells the model what it does, with `Args:` for its parameters.")
    described = parse_google_format_docstring(str(text).strip())[1] or {}
    shown = [each for each in parameters(function).values() if each.name not in hidden and each.kind not in VARIADIC]

    def schema_for(parameters: list[inspect.Parameter], hints: dict[str, Any]) -> Schema:
        stand_in: Any = lambda: None  # noqa: E731
        stand_in.__name__ = name
        stand_in.__doc__ = text
        stand_in.__annotations__ = hints
        stand_in.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
        return get_json_schema(stand_in)

    hints = {}
    for each in shown:
        require(
            each.annotation is not each.empty, f"has no type hint for `{each.name}`. Add one, as in `{each.name}: str`."
        )
        require(
            each.name in described,
            f"does not describe `{each.name}`. Under `Args:` in its docstring, add the line `{each.name}: What it is.`",
        )
        try:
            hints[each.name] = _resolved(each.annotation, function)
            _validator(json.dumps(schema_for([each], {each.name: hints[each.name]})["function"]["parameters"]))
        except Exception as error:  # resolving a hint runs the user's code
            raise OmniError(
                f"has `{each}`, which JSON cannot describe ({error!s:.200}). Use str, int, float, bool, Literal, list, "
                "dict or unions of them. For the row's own media, take a parameter of type `Prompt`."
            ) from error
    try:
        return schema_for(shown, hints | {"return": _resolved(inspect.signature(function).return_annotation, function)})
    except Exception:  # the result needs no schema
        return schema_for(shown, hints)


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def prompt_parameters(function: Callable[..., Any]) -> list[str]:
    """The parameters that ask for the episode's prompt."""
    found = parameters(function).values()
    return [each.name for each in found if hint_of(each.annotation, function) in (Prompt, Prompt | None)]


def hint_of(annotation: Any, function: Callable[..., Any]) -> Any:
    """The type that a function's annotation stands for. `Any` if there is none, or if only a type checker knows it."""
    try:
        return _resolved(annotation, function)
    except Exception:  # resolving runs the user's code
        return Any


def definition(function: Any) -> Any:
    """The `def` behind a partial or a callable object."""
    if isinstance(function, partial):
        return function if "__wrapped__" in vars(function) else definition(function.func)
    return type(function).__call__ if _is_object(function) and not hasattr(function, "__wrapped__") else function


def nested_form(tool: Mapping[str, Any]) -> Schema:
    """A schema as templates take it, also from the flat form of OpenAI's Responses API."""
    function = tool.get("function") or {key: value for key, value in tool.items() if key != "type"}
    require(
        isinstance(function, Mapping) and isinstance(function.get("name"), str), "one of its `tools` has no `name`."
    )
    return {"type": "function", "function": dict(function)}


def name_in(schema: Schema) -> str:
    return str(schema["function"]["name"])


def check_schema(schema: Schema) -> None:
    """Raise an `OmniError` unless calls can be checked against it."""
    try:
        _validator_of(schema)
    except SchemaError as error:
        raise OmniError(
            f"the parameters of the tool `{name_in(schema)}` are no JSON schema: {error.message:.200}. Mend them."
        ) from error


def checked_arguments(schema: Schema, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the arguments, with 3.0 as 3 where an integer is due. A `ToolError` says why they do not fit."""
    validator = _validator_of(schema)
    error = best_match(validator.iter_errors(dict(arguments)))
    if error is None:
        return dict(_converted(dict(arguments), [validator.schema], validator.schema))
    place = f"`{error.json_path.removeprefix('$.')}`: " if error.absolute_path else ""
    message = error.message
    if len(message) > _MESSAGE_CHARACTERS:  # it quotes the value first, and ends with what is wrong
        message = f"{message[:60]} ... {message[60 - _MESSAGE_CHARACTERS :]}"
    known = ", ".join((schema["function"].get("parameters") or {}).get("properties") or ()) or "no arguments"
    raise ToolError(f"Wrong arguments. {place}{message}. `{name_in(schema)}` takes {known}.")


def _docstring(function: Any) -> str | None:
    """A callable object has it on its `__call__`, or else on its class."""
    while isinstance(function, partial) and "__wrapped__" not in vars(function):
        function = function.func
    is_on_call = _is_object(function) and definition(function).__doc__
    return inspect.getdoc(definition(function) if is_on_call else function)


def _is_object(function: Any) -> bool:
    return not (inspect.isroutine(function) or isinstance(function, partial | type))


def _resolved(annotation: Any, function: Callable[..., Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        raise NameError("there is no type hint")
    holder: Any = lambda: None  # noqa: E731
    holder.__annotations__ = {"hint": annotation}
    names = {"Prompt": Prompt} | getattr(inspect.unwrap(definition(function)), "__globals__", {})
    return typing.get_type_hints(holder, names)["hint"]


def _validator_of(schema: Schema) -> Validator:
    return _validator(json.dumps(schema["function"].get("parameters") or {}))


@lru_cache(maxsize=4096)
def _validator(text: str) -> Validator:
    schema = _strict(json.loads(text))
    if isinstance(schema, dict) and not schema.keys() & _ADMIT_OTHER_KEYS:
        schema["additionalProperties"] = False
    kind = validator_for(schema, default=Draft202012Validator)
    kind.check_schema(schema)
    return kind(schema, registry=Registry())  # an empty one, so that a `$ref` is never downloaded


def _strict(schema: Any) -> Any:
    """Plain JSON Schema for what transformers means by `nullable` and by a tuple."""
    if isinstance(schema, list):
        return list(map(_strict, schema))
    if not isinstance(schema, dict):
        return schema
    schema = schema | {key: _strict(schema[key]) for key in _HOLDERS_OF_SCHEMAS if key in schema}
    for key in _MAPS_OF_SCHEMAS:
        if isinstance(schema.get(key), dict):
            schema[key] = {name: _strict(inner) for name, inner in schema[key].items()}
    if isinstance(schema.get("prefixItems"), list) and "items" not in schema:
        schema = dict.fromkeys(("minItems", "maxItems"), len(schema["prefixItems"])) | schema
    return {"if": {"type": "null"}, "else": schema} if schema.pop("nullable", False) else schema


def _converted(value: Any, schemas: list[Any], root: Any) -> Any:
    """`schemas` are those that the value may have to fit."""
    choices = [choice for schema in schemas for choice in _choices(schema, root)]
    if isinstance(value, dict):
        inner = lambda key: [each.get("properties", {}).get(key, each.get("additionalProperties")) for each in choices]  # noqa: E731
        return {key: _converted(item, inner(key), root) for key, item in value.items()}
    if isinstance(value, list):
        lists = [[*each.get("prefixItems", ()), *[each.get("items")] * len(value)] for each in choices]
        return [_converted(item, [each[index] for each in lists], root) for index, item in enumerate(value)]
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        raise ToolError(f"Wrong arguments. {value} is not a finite number.")
    types = re.findall(r"\w+", " ".join(str(each.get("type")) for each in choices))
    return int(value) if "integer" in types and "number" not in types and value.is_integer() else value


def _choices(schema: Any, root: Any) -> list[dict[str, Any]]:
    if not isinstance(schema, dict):
        return []
    inner = [schema.get("else"), *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
    if match := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(schema.get("$ref"))):
        inner.append(root.get(match[1], {}).get(match[2]))
    return [schema, *(choice for each in inner for choice in _choices(each, root))]
