"""Every model template that TRL ships is bridged as it renders a tool turn itself, or is refused with the cause."""

from collections import Counter

import pytest
from trl.chat_template_utils import add_response_schema

from omni.modules import OmniError
from omni.modules.types.prompts import Message, ToolCall
from tests.helpers import question
from tests.modules.encoding.tools.shipped import SHIPPED, text_encoder
from tests.modules.encoding.tools.test_bridges import CALLING, OPTIONS, RED
from tests.templates import template_text

RESULT = "Seven31"


def outcome(name, tool_format):
    """How a template's bridge is made, once it has been compared with what transformers renders of a whole talk."""
    encoder = text_encoder(template_text(name), name, tool_format=tool_format)
    family = encoder.family
    dialect = encoder.text.dialect
    results = [Message("tool", (RESULT,))]
    try:
        ids = encoder.replies.write(question(), CALLING, OPTIONS)
        bridge = encoder.bridge(CALLING, results, ids[-1], OPTIONS, 4096)
    except OmniError as error:
        assert "tool_format" in str(error)
        return "refused"

    def turn(role, text, **more):
        return {"role": role, "content": family.content(Message(role, (text,))), **more}

    call = {"id": "abcdef123", "type": "function", "function": {"name": "zoom", "arguments": {"color": "red"}}}
    has_tool_turn = dialect.placement(results) == "tool"
    talk = [turn("user", "Which card?")]
    if dialect.writes_calls:
        talk += [turn("assistant", "", tool_calls=[call]), turn("tool", RESULT, name="zoom", tool_call_id=call["id"])]
    else:
        result = turn("tool", RESULT) if has_tool_turn else turn("user", f"<tool_response>\n{RESULT}\n</tool_response>")
        talk += [turn("assistant", "red"), result]
    tools = OPTIONS["tools"] if dialect.lists_tools else None
    text = family.tokenizer.apply_chat_template(talk, tools=tools, add_generation_prompt=True, tokenize=False)
    after_call = family.tokenize(text.rpartition("red")[2])
    # An engine stops at the first stop token. Without one, the template ends earlier turns with another token.
    stops = [index for index, token in enumerate(after_call[: -len(RESULT)]) if token in family.stop_ids]
    assert bridge.ids.tolist() == after_call[stops[0] + 1 if stops else 0 :], name
    assert RESULT in bridge.text
    try:
        encoder.check_episodes(OPTIONS)
    except OmniError as error:
        assert "no response_template" in str(error)
        assert "tool_format" in str(error)
        return "own tool turn, calls need a parser"
    assert encoder.read_turn(ids, encoder.text.render(question(), OPTIONS), OPTIONS).calls == (RED,), name
    return "own tool turn" if has_tool_turn else "user turn"


@pytest.mark.slow
def test_each_is_bridged_as_it_renders_a_tool_turn_or_is_refused_and_then_takes_json():
    outcomes = {name: outcome(name, "auto") for name in SHIPPED}
    counts = {"own tool turn": 36, "own tool turn, calls need a parser": 50, "user turn": 20, "refused": 2}
    assert Counter(outcomes.values()) == counts
    for name in (name for name, found in outcomes.items() if found not in ("own tool turn", "user turn")):
        assert outcome(name, "json") in ("own tool turn", "user turn"), name


@pytest.mark.parametrize("name", ["glm4moe", "gptoss", "gemma4", "llama3_1"])
def test_a_format_of_the_templates_own_needs_the_tokenizers_parser_which_is_guarded(name):
    with pytest.raises(OmniError, match=r"format of its own.*no response_template.*tool_format"):
        text_encoder(template_text(name)).check_episodes(OPTIONS)
    encoder = text_encoder(template_text(name))
    add_response_schema(encoder.family.tokenizer)
    encoder.check_episodes(OPTIONS)
    asked = encoder.text.render(question(), OPTIONS)
    call = ToolCall("zoom", {"color": "dark red"})
    ids = encoder.replies.write(question(), Message("assistant", (), (call,)), OPTIONS)
    assert encoder.read_turn(ids, asked, OPTIONS).calls == (call,)
    cut = encoder.family.tokenize(encoder.family.tokenizer.decode(ids).partition(" red")[0])
    for ending in ([], ids[-1:]):
        (malformed,) = encoder.read_turn(cut + ending, asked, OPTIONS).calls
        assert "cannot be read" in malformed.fault
    answer = encoder.replies.write(question(), Message("assistant", ("It is 7.",)), OPTIONS)
    reply = encoder.read_turn(answer, asked, OPTIONS)
    assert (reply.calls, reply.parts[0][-8:]) == ((), "It is 7.")


def test_a_parser_that_does_not_read_the_templates_calls_is_not_used():
    other = text_encoder(template_text("qwen3")).family.tokenizer
    add_response_schema(other)
    encoder = text_encoder(template_text("glm4moe"))
    encoder.family.tokenizer.response_template = other.response_template
    with pytest.raises(OmniError, match=r"does not read back.*tool_format"):
        encoder.check_episodes(OPTIONS)
