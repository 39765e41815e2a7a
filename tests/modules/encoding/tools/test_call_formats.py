"""Whatever a model writes is a call, a malformed call with its cause, or text."""

import random

import pytest

from omni.modules.encoding.tools.json_calls import JsonFormat
from omni.modules.encoding.tools.short_calls import ShortFormat
from omni.modules.encoding.tools.values import checked
from omni.modules.encoding.tools.xml_calls import XmlFormat
from omni.modules.types.prompts import Message, ToolCall

JSON, XML, SHORT = FORMATS = (JsonFormat(), XmlFormat(), ShortFormat())
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def tool(name, **properties):
    return {name: {"name": name, "parameters": {"type": "object", "properties": properties}}}


TOOLS = tool("calc", expression=STRING) | tool("zoom", image=INTEGER, box={"type": "array"}) | tool("now")
TOOLS |= tool("f", a=INTEGER, b=STRING)
each_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)


def tagged(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


def calc(form, expression):
    return form.write(ToolCall("calc", {"expression": expression}), TOOLS)


@each_format
@pytest.mark.parametrize(
    "call",
    [
        ToolCall("now"),
        ToolCall("zoom", {"image": 0, "box": [1, 2.5, -3, {"x": None, "y": True}]}),
        ToolCall("f", {"b": "x, y=(2"}),
        *(
            ToolCall("calc", {"expression": text})
            for text in (
                *("007", "False", "", " a ", "    if x:\n        pass\n", "it's", '"so"', "a)b", "max(1, 2)", "x=3"),
                *("expression=1", "</tool_call>", "<think>", "</think>", "</parameter> is a tag", "é\\n", "calc(1)"),
            )
        ),
    ],
    ids=lambda call: repr(call.arguments),
)
def test_a_call_is_read_as_it_was_written(form, call):
    text = f"Let me see.\n{form.write(call, TOOLS)}\n{form.write(call, TOOLS)}"
    assert form.read(text, TOOLS) == Message("assistant", ("Let me see.",), (call, call))


@each_format
@pytest.mark.parametrize(
    ("turn", "run"),
    [
        ("<think>Maybe {draft}? No.</think>{real}", True),
        ("Maybe {draft}? No.</think>{real}", True),
        ("[THINK]{draft}[/THINK]{real} Done.", True),
        ("<think>{draft}</think>It is 4.", False),
        ("<think>I could write <tool_call> or calc(</think>It is 4.", False),
        ("<think>Maybe {draft}? No. {real}\n", True),
        ("<think>Maybe {draft}? No.", False),
        ("{real} See [/the/reason] and [analysis].", True),
    ],
)
def test_a_call_that_is_drafted_in_the_thinking_is_not_run(form, turn, run):
    """Field report 50."""
    message = form.read(turn.format(draft=calc(form, "1"), real=calc(form, "2")), TOOLS)
    assert message.calls == (ToolCall("calc", {"expression": "2"}),) * run
    assert (calc(form, "1") in message.parts[0]) == ("{draft}" in turn)


@each_format
def test_a_call_at_which_a_stop_string_ends_the_turn_is_run_only_after_the_thinking(form):
    (draft,) = form.read(f"<think>Maybe {calc(form, '1')}", TOOLS, has_stop_token=False).calls
    assert (draft.name, draft.arguments) == ("calc", {})
    assert "End your thinking first" in draft.fault
    for thinking in ("", "<think>Hm.</think>"):
        calls = form.read(thinking + calc(form, "1"), TOOLS, has_stop_token=False).calls
        assert calls == (ToolCall("calc", {"expression": "1"}),)


@each_format
def test_no_part_of_a_call_that_was_cut_off_is_run(form):
    text = form.write(ToolCall("zoom", {"image": 10, "box": [1, 2]}), TOOLS)
    for end in range(len("zoom(" if form is SHORT else "<tool_call>"), len(text)):
        (call,) = form.read(text[:end], TOOLS).calls
        assert call.fault


@pytest.mark.parametrize(
    ("form", "text", "cause"),
    [
        (JSON, tagged('{"name": "f", "arguments": {"a": 1}'), "JSON is broken"),
        (JSON, tagged("[1]"), 'no object with a "name"'),
        (JSON, tagged('{"name": 3}'), 'no object with a "name"'),
        (JSON, tagged(""), "JSON is broken"),
        (JSON, tagged('{"name": "f", "a": 1}'), 'under "arguments"'),
        (JSON, tagged('{"name": "f", "arguments": [1]}'), "are no object"),
        (JSON, tagged('{"name": "f", "arguments": "{} {}"}'), "are no object"),
        (JSON, tagged('{"name": "f", "arguments": {"a": NaN}}'), "not finite"),
        (JSON, tagged('{"name": "f", "arguments": {"a": 1e999}}'), "not finite"),
        (JSON, tagged('{"name": "f", "arguments": {"a": 1, "a": 2}}'), "key twice"),
        (JSON, tagged('{"name": "f", "arguments": {"b": "\\ud83d"}}'), "half of a character"),
        (JSON, tagged('{"name": "f", "arguments": {"a": ' + "[" * 50 + "]" * 50 + "}}"), "too deeply"),
        (JSON, tagged("[" * 100_000), "too deeply"),
        (JSON, tagged('{"name": "now"} {"name": "now"}'), "</tool_call> does not follow"),
        (JSON, '{"name": "now"}\n</tool_call>', "does not begin with"),
        (JSON, XML.write(ToolCall("now"), TOOLS), "JSON is broken"),
        (XML, JSON.write(ToolCall("now"), TOOLS), "<function=NAME> does not open"),
        (XML, "<function=now>\n</function>", "does not begin with"),
        (XML, tagged("<function=f>\n<parameter=a>\n1\n<parameter=b>\nx\n</parameter>\n</function>"), "does not end"),
        (XML, tagged("<function=f>\n<parameter=a>\n1\n</parameter>"), "</function> is missing"),
        (XML, tagged("<function=f>" + "<parameter=a>1</parameter>" * 2 + "</function>"), "twice"),
        (SHORT, JSON.write(ToolCall("now"), TOOLS), "it has tags"),
        (SHORT, "zoom(1, 2, 3, 4)", "too many arguments. Write zoom(image, box: list)."),
        (SHORT, "f(1, a=2)", "twice"),
        (SHORT, "f(, x)", "missing"),
        (SHORT, " look(red) ", "no tool look"),
        (SHORT, "<think>Hm.</think>look(red)", "no tool look"),
    ],
    ids=lambda value: getattr(value, "name", None) or value[:50],
)
def test_a_malformed_call_says_what_is_wrong_with_it(form, text, cause):
    (call,) = form.read(text, TOOLS).calls
    assert cause in call.fault
    assert len(call.fault) < 250


@pytest.mark.parametrize("form", [JSON, XML], ids=["json", "xml"])
def test_a_broken_call_does_not_swallow_the_next(form):
    broken, whole = form.read(calc(form, "1")[:-30] + "\n" + calc(form, "2"), TOOLS).calls
    assert (broken.name, bool(broken.fault)) == ("calc", True)
    assert whole == ToolCall("calc", {"expression": "2"})


@pytest.mark.parametrize(
    ("form", "text", "name", "arguments"),
    [
        (JSON, '<tool_call>{ "arguments" :{"a":1} ,"name":"f" }</tool_call>', "f", {"a": 1}),
        (JSON, tagged('{"name": "f", "arguments": "{\\"a\\": 1}"}'), "f", {"a": 1}),
        (JSON, tagged('{"name": "f", "parameters": {"b": "x\ny"}}'), "f", {"b": "x\ny"}),
        (JSON, tagged('{"name": "unlisted", "arguments": null}'), "unlisted", {}),
        (XML, "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>", "f", {"a": 1}),
        (SHORT, " calc(347*82)", "calc", {"expression": "347*82"}),
        (SHORT, "So calc((1,000 + 2) * 3).", "calc", {"expression": "(1,000 + 2) * 3"}),
        (SHORT, "calc(12)", "calc", {"expression": "12"}),
        (SHORT, "calc(expression='1+1')", "calc", {"expression": "1+1"}),
        (SHORT, 'calc(sum="1+1")', "calc", {"sum": "1+1"}),
        (SHORT, "zoom(0, [1,2,3,4])", "zoom", {"image": 0, "box": [1, 2, 3, 4]}),
        (SHORT, "zoom(box=(left, 2), image=1.0,)", "zoom", {"image": 1, "box": ["left", 2]}),
        (SHORT, 'f(a=1, b="x")', "f", {"a": 1, "b": "x"}),
        (SHORT, "f(__import__('os'), 2)", "f", {"a": "__import__('os')", "b": "2"}),
    ],
)
def test_what_is_unambiguous_is_read(form, text, name, arguments):
    assert repr(sorted(form.read(text, TOOLS).calls[0].arguments.items())) == repr(sorted(arguments.items()))
    assert form.read(text, TOOLS).calls == (ToolCall(name, arguments),)


@pytest.mark.parametrize(
    "text", ["It is look(red).", "O(n)", "So recalc(1)", "\\boxed{4}", "look(red) and (so)", "calc"]
)
def test_in_the_short_format_other_brackets_are_text(text):
    assert SHORT.read(text, TOOLS) == Message("assistant", (text,))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "\n  [1]\n", "\n  [1]\n"),
        (INTEGER, " 7 ", 7),
        (INTEGER, "7.0", 7),
        (INTEGER, "7.5", "7.5"),
        (INTEGER, "True", "True"),
        (INTEGER, "7 # or 8", "7 # or 8"),
        (INTEGER, "9" * 5000, "9" * 5000),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "-.5", -0.5),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "true", True),
        ({"type": "array"}, "['a', None, true]", ["a", None, True]),
        ({"type": "array"}, "[" * 500 + "]" * 500, "[" * 500 + "]" * 500),
        ({"type": "object"}, "{'a': 1}", {"a": 1}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"anyOf": [STRING, INTEGER]}, "7", 7),
        ({"anyOf": [STRING, INTEGER]}, "007", "007"),
        ({"anyOf": [STRING, {"type": "null"}]}, "7", "7"),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "None", None]}, "None", "None"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/properties/x"}, "12", 12),
        (True, "[1]", [1]),
        ({}, "two words", "two words"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_value_in_xml_has_the_type_that_its_schema_gives(schema, text, value):
    tools = {"f": {"name": "f", "parameters": {"properties": {"x": schema}, "$defs": {"code": STRING}}}}
    (call,) = XML.read(tagged(f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>"), tools).calls
    assert repr(call.arguments["x"]) == repr(value)


@each_format
def test_no_text_makes_a_parser_raise(form):
    pieces = [
        *"()[]{},=:'\"\\\n\0 1-",
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "zoom(",
        "f(",
        "b'x'",
        "1j",
    ]
    whole = form.write(ToolCall("zoom", {"image": 1, "box": [1, {"a": "b"}]}), TOOLS)
    chance = random.Random(0)
    for _ in range(2000):
        text = whole
        for _ in range(chance.randint(1, 4)):
            place = chance.randrange(len(text) + 1)
            text = text[:place] + chance.choice(pieces) + text[place + chance.randrange(3) :]
        for call in form.read(text, TOOLS).calls:
            checked(call.arguments)


def test_the_short_format_describes_a_tool_in_a_line():
    tools = tool("zoom", side={"enum": ["left", "right"], "description": "Which."})
    tools["zoom"]["description"] = "Look\n  closer.\n\nMuch more."
    assert SHORT.describe(tools | tool("now")) == "Tools:\nzoom(side: left|right): Look closer.\nnow()"
