"""Functions as tools: what the model is shown, and what its calls must be like."""

import re
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

import PIL.Image
import pytest
from transformers.utils import get_json_schema

from omni.datamodules import ToolSettings
from omni.datamodules.tools.builtin.catalog import BUILT_IN
from omni.datamodules.tools.provider import ToolError
from omni.datamodules.tools.schemas import checked_arguments
from omni.datamodules.tools.toolbox import open_toolbox
from omni.modules import OmniError
from omni.modules.types.prompts import Prompt
from tests.datamodules.tools.playing import add, begun, call, names, step, texts

FILE = '''
from __future__ import annotations
from os.path import join
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omni.modules.types.prompts import Prompt

def name_of_row(prompt: Prompt, suffix: str) -> Unknown:
    """Name the row.

    Args:
        suffix: What follows.
    """
    return prompt.id + suffix

def _helper(x): ...
'''


async def search(
    query: str, box: tuple[int, int], pages: list[int] | None = None, order: Literal["new", "old"] | None = "new"
) -> list[dict[str, str]]:
    """Search.

    Args:
        query: Words,
            on two lines. (choices: ["cat", "dog"])
        box: Where.
        pages: Which.
        order: How.
    """
    return repr((query, box, pages, order))


class Scale:
    """Multiply.

    Args:
        x: A number.
    """

    def __init__(self, factor=2):
        self.factor = factor

    def __call__(self, x: int, /):
        return x * self.factor

    def inverse(self, x: float) -> float:
        """Divide.

        Args:
            x: A number.
        """
        return x / self.factor


@pytest.mark.parametrize("function", [add, search, Scale().inverse, lru_cache(add)])
def test_the_schema_is_the_one_that_trl_shows(function):
    assert open_toolbox(function).schemas() == [get_json_schema(function)]


@pytest.mark.parametrize(
    ("tool", "name", "shown", "result"),
    [
        (partial(add, b=10), "add", "a", "16"),
        (partial(add, 10), "add", "b", "16"),
        ({"name": add, "options": {"b": 10}}, "add", "a", "16"),
        (Scale(3), "Scale", "x", "18"),
        (partial(Scale(3)), "Scale", "x", "18"),
        (ToolSettings(Scale, {"factor": 5}), "Scale", "x", "30"),
        (Scale().inverse, "inverse", "x", "3.0"),
    ],
)
def test_what_is_bound_is_hidden_and_cannot_be_overridden(tool, name, shown, result):
    [schema] = open_toolbox(tool).schemas()
    assert list(schema["function"]["parameters"]["properties"]) == [shown]
    feedback = step(begun(tool), call(name, **{shown: 6}), call(name, a=1, b=1))
    assert texts(feedback)[0] == result
    assert feedback.mistakes == 1


@pytest.mark.parametrize("name", ["own.py", "own.py:name_of_row"])
def test_a_function_in_a_file_gets_the_prompt(name):
    Path("own.py").write_text(FILE)
    [schema] = open_toolbox(name).schemas()
    assert list(schema["function"]["parameters"]["properties"]) == ["suffix"]
    assert texts(step(begun(name), call("name_of_row", suffix="!"))) == ["row!"]


def test_a_file_alone_must_hold_only_tools_or_list_them():
    Path("own.py").write_text(f"{FILE}\ndef main(): ...")
    with pytest.raises(OmniError, match=r"`main` has no docstring.*own.py:FUNCTION"):
        open_toolbox("own.py")
    Path("own.py").write_text(f"{FILE}\ndef main(): ...\n__all__ = ['name_of_row']")
    assert names(open_toolbox("own.py").schemas()) == ["name_of_row"]


def test_a_built_in_tool_hides_its_prompt_and_options():
    for name, function in BUILT_IN.items():
        [schema] = open_toolbox(name).schemas()
        assert open_toolbox(function).schemas() == [schema]
        assert not schema["function"]["parameters"]["properties"].keys() & {"prompt", *(function.__kwdefaults__ or ())}


def undocumented(x: int): ...


def untyped(x):
    """Do.

    Args:
        x: It.
    """


def undescribed(x: int, prompt: Prompt):
    """Do."""


def of_pixels(x: PIL.Image.Image):
    """Do.

    Args:
        x: It.
    """


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        (undocumented, "`undocumented` has no docstring"),
        (untyped, "`untyped` has no type hint for `x`"),
        (undescribed, "`undescribed` does not describe `x`"),
        (of_pixels, "`of_pixels` has `x: PIL.Image.Image`, which JSON cannot describe"),
        (lambda: 1, "Define it with `def`"),
        ([add, partial(add, b=2)], "2 tools are named `add`"),
        ({"name": add, "options": {"c": 1}}, "no option `c`. Its options are: a, b."),
        ({"name": "calculator", "options": {"expression": "1"}}, "no option `expression`"),
        ({"name": "mcp", "options": {"comand": "x"}}, "Its options are: command"),
        ({"name": add, "weight": 1}, "with no other keys"),
        (3, "3 cannot be read"),
        ("zom", "a built-in tool (zoom,"),
        ("gone.py:f", "there is no file"),
        ("json.nothing", "cannot import `json.nothing`"),
        (dict, "is not written in Python"),
        ("math.pi", "cannot be called"),
        ("http://127.0.0.1:1", "{name: mcp"),
    ],
)
def test_a_tool_that_cannot_be_offered_is_refused_at_the_start(tools, words):
    with pytest.raises(OmniError, match=re.escape(words)):
        open_toolbox(tools)


def test_whole_floats_become_integers_and_an_optional_argument_takes_null():
    arguments = {"query": "cat", "box": [1.0, 2], "pages": [3.0], "order": None}
    assert texts(step(begun(search), call("search", **arguments))) == ["('cat', [1, 2], [3], None)"]
    assert repr(arguments["pages"]) == "[3.0]"


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"query": "cow"}, "`query`: 'cow' is not one of"),
        ({"query": None}, "`query`: None is not"),
        ({"box": [1]}, "`box`: [1] is too short"),
        ({"box": [1, 2.5]}, "`box[1]`: 2.5 is not of type 'integer'"),
        ({"pages": [True]}, "`pages[0]`: True is not of type 'integer'"),
        ({"pages": "x" * 9000}, "is not of type 'array'"),
        ({"page": 1}, "'page' was unexpected"),
    ],
)
def test_arguments_that_do_not_fit_are_explained_briefly(wrong, words):
    feedback = step(begun(search), call("search", **{"query": "cat", "box": [1, 2]} | wrong))
    [text] = texts(feedback)
    assert words in text
    assert text.endswith("`search` takes query, box, pages, order.")
    assert len(text) < 450
    assert feedback.mistakes == 1


def test_a_servers_schema_may_refer_to_its_own_parts_and_admit_other_keys():
    point = {"type": "object", "properties": {"x": {"type": "integer"}, "nullable": {"type": "number"}}}
    parameters = {"$defs": {"P": point}, "properties": {"p": {"$ref": "#/$defs/P"}}, "additionalProperties": True}
    schema = {"function": {"name": "f", "parameters": parameters}}
    assert repr(checked_arguments(schema, {"p": {"x": 1.0, "nullable": 2.0}, "q": 3.0})) == (
        "{'p': {'x': 1, 'nullable': 2.0}, 'q': 3.0}"
    )
    with pytest.raises(ToolError, match="nan is not a finite number"):
        checked_arguments(schema, {"p": {"nullable": float("nan")}})
