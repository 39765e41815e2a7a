"""Rows that hold tool calls and their results, in the forms that people have."""

import json
import logging
import re

import pytest
import torch

from omni.datamodules import DatasetSettings, PromptDataModule
from omni.datamodules.sources import open_source
from omni.modules import OmniError
from omni.modules.encoding.conversations import conversation_samples
from omni.modules.encoding.encoder import Encoder
from omni.modules.methods.sft import SFT
from omni.modules.policy.batching import plain_batch
from omni.modules.types.prompts import Message, ToolCall
from tests.datamodules.samples import opened, ready, turn, write, write_parquet
from tests.helpers import load_policy, picture, quiet_trainer, write_jsonl

ADD = {"name": "add", "arguments": {"a": 1, "b": 2}}
FIND = {"name": "find", "arguments": {"city": "Köln", "near": {"km": 1.5}}}
FUNCTIONS = [
    {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}},
    {"name": "find", "parameters": {"type": "object", "properties": {"city": {"type": "string", "enum": ["Köln"]}}}},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ASK = turn("user", "Go.")
DONE = turn("assistant", "Done.")
EXPECTED = (
    Message("user", ("Go.",)),
    Message("assistant", (), (ToolCall(**ADD), ToolCall(**FIND))),
    Message("tool", ("3",)),
    Message("tool", ('{"found": true}',)),
)


def as_text(call):
    return call | {"arguments": json.dumps(call["arguments"])}


def calls(*functions, content=None):
    made = [{"id": function["name"][0], "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": content, "tool_calls": made}


def reply(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def shared(speaker, value):
    return {"from": speaker, "value": value}


def first(row, **settings):
    return opened(write_jsonl("rows.jsonl", [row]), **settings)[0]


RESULTS = [reply("a", "3"), reply("f", '{"found": true}')]
OPENAI = [ASK, calls(ADD, FIND), *RESULTS, DONE]
FORMS = {
    "transformers": {"messages": [ASK, calls(ADD, FIND), turn("tool", 3), turn("tool", {"found": True}), DONE]},
    "openai, by id": {"messages": [ASK, calls(as_text(ADD), as_text(FIND), content=""), *RESULTS[::-1], DONE]},
    "flat, by name": {
        "messages": [
            ASK,
            {"role": "assistant", "tool_calls": json.dumps([ADD, FIND])},
            {"role": "function", "name": "find", "content": [{"type": "text", "text": '{"found": true}'}]},
            {"role": "function", "name": "add", "content": "3"},
            DONE,
        ],
        "tools": FUNCTIONS,
    },
    "written out": {"messages": json.dumps(OPENAI), "tools": json.dumps(TOOLS)},
    "sharegpt": {
        "conversations": [
            shared("human", "Go."),
            shared("function_call", json.dumps([ADD, as_text(FIND)])),
            shared("observation", '[3, {"found": true}]'),
            shared("gpt", "Done."),
        ],
        "tools": json.dumps(FUNCTIONS),
    },
    "sharegpt, with tags": {
        "conversations": [
            shared("human", "Go."),
            shared(
                "function_call", "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in (ADD, FIND))
            ),
            shared("observation", '3\n</tool_response>\n<tool_response>\n{"found": true}'),
            shared("gpt", "Done."),
        ]
    },
    "ms-swift": {
        "messages": [
            ASK,
            *(turn("tool_call", json.dumps(call)) for call in (ADD, FIND)),
            *(turn("tool_response", result["content"]) for result in RESULTS),
            DONE,
        ],
        "tools": [json.dumps(function | {"parameters": json.dumps(function["parameters"])}) for function in FUNCTIONS],
    },
    "responses": {
        "messages": [
            ASK,
            {"type": "reasoning", "id": "r", "summary": []},
            {"type": "function_call", "id": "1", "call_id": "a", "status": "completed", **as_text(ADD)},
            {"type": "function_call", "id": "2", "call_id": "f", **as_text(FIND)},
            {"type": "function_call_output", "call_id": "f", "output": '{"found": true}'},
            {"type": "function_call_output", "call_id": "a", "output": "3"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]},
        ],
        "tools": [{"type": "function", **function} for function in FUNCTIONS],
    },
    "trl's completion": {"prompt": [ASK], "completion": OPENAI[1:]},
    "a completion that begins with results": {"prompt": OPENAI[:2], "completion": [*RESULTS[::-1], DONE]},
    "chosen, with the prompt": {"prompt": "Go.", "chosen": OPENAI},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_prompt_and_no_warning(form, caplog):
    with caplog.at_level(logging.WARNING, "omni"):
        path = write_jsonl("rows.jsonl", [{"tools": TOOLS} | FORMS[form]])
        ready(str(path), val_fraction=0)
    (prompt,) = opened(path)
    assert (prompt.messages, prompt.response, prompt.response_calls) == (EXPECTED, "Done.", ())
    assert prompt.template_kwargs == {"tools": TOOLS}
    assert not caplog.text


def test_the_legacy_form_has_its_functions_in_a_column_of_that_name():
    asked = {"role": "assistant", "content": None, "function_call": as_text(ADD)}
    prompt = first({"messages": [ASK, asked, turn("function", "3"), DONE], "functions": FUNCTIONS})
    assert prompt.messages[1:] == (Message("assistant", (), (ToolCall(**ADD),)), Message("tool", ("3",)))
    assert prompt.template_kwargs == {"tools": TOOLS}
    assert not first({"messages": [ASK, DONE], "functions": FUNCTIONS}).template_kwargs


def test_parquet_adds_no_keys_to_arguments_and_schemas_and_no_decimals():
    wide = {"name": "add", "arguments": {"a": 0.5, "near": {"miles": 1}}}
    asked = [ASK | {"tool_calls": None, "tool_call_id": None}]
    rows = [{"messages": asked + rest, "tools": TOOLS} for rest in (OPENAI[1:], [calls(wide)], [DONE])]
    whole, ending, plain = opened(write_parquet("rows.parquet", rows))
    assert repr(whole.messages) == repr(EXPECTED)
    assert ending.response_calls == (ToolCall(**wide),)
    assert (plain.messages, plain.response, plain.template_kwargs) == (EXPECTED[:1], "Done.", {"tools": TOOLS})


def test_a_null_that_is_written_as_json_stays():
    prompt = first({"messages": [ASK, calls({"name": "add", "arguments": '{"a": null}'}, {"name": "now"})]})
    assert prompt.response_calls == (ToolCall("add", {"a": None}), ToolCall("now"))


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        ([calls(ADD)], ""),
        ([calls(ADD, content="Adding.")], "Adding."),
        ([turn("assistant", "Adding."), turn("tool_call", json.dumps(ADD))], "Adding."),
        ([shared("function_call", f"<think>Hm.</think>\n{json.dumps(ADD)}")], "<think>\nHm.\n</think>\n\n"),
        (
            [{"type": "reasoning", "summary": [{"text": "Hm."}]}, {"type": "function_call", **ADD}],
            "<think>\nHm.\n</think>\n\n",
        ),
    ],
)
def test_a_row_may_end_with_a_call(ending, text):
    prompt = first({"messages": [ASK, *ending]})
    assert (prompt.messages, prompt.response, prompt.response_calls) == (EXPECTED[:1], text, (ToolCall(**ADD),))
    assert json.loads(prompt.answer) == ADD


def test_a_call_that_is_marked_as_bad_is_not_taught():
    prompt = first({"messages": [ASK, calls(ADD)], "answer": "3", "kto_tag": False})
    assert (prompt.response, prompt.response_calls) == (None, ())


def test_the_template_and_the_rows_additions_go_to_the_last_user_turn():
    earlier = [turn("user", "Hi."), calls(ADD), reply("a", ""), DONE]
    row = {"history": earlier, "messages": OPENAI[:-1], "context": "3", "options": ["x", "y"], "answer": "A"}
    prompt = first(row | {"system": "Be brief."}, prompt_template="{question} Think.")
    assert prompt.messages == (
        Message("system", ("Be brief.",)),
        Message("user", ("Hi.",)),
        Message("assistant", (), (ToolCall(**ADD),)),
        Message("tool", ()),
        Message("assistant", ("Done.",)),
        Message("user", ("3\n\nGo.\nA. x\nB. y Think.",)),
        *EXPECTED[1:],
    )


@pytest.mark.parametrize("is_inline", [True, False])
def test_media_stay_with_their_results_when_those_are_put_in_call_order(is_inline):
    names = [write(f"{number}.bmp", picture(number)._data).name for number in range(3)]
    asked, found, added = ([{"type": "image", "image": name}] if is_inline else "<image>" for name in names)
    messages = [turn("user", asked), calls(ADD, FIND), reply("f", found), reply("a", added), DONE]
    prompt = first({"messages": messages} | ({} if is_inline else {"images": names}))
    assert [[part.name for part in message.parts] for message in prompt.messages] == [
        ["0.bmp"],
        [],
        ["2.bmp"],
        ["1.bmp"],
    ]


def test_a_tools_text_names_no_file():
    prompt = first({"messages": [ASK, calls(ADD), reply("a", "<img>logo.png</img>"), DONE]})
    assert prompt.messages[-1].parts == ("<img>logo.png</img>",)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([ASK, RESULTS[0], DONE], "result that follows no call"),
        ([ASK, DONE, RESULTS[0], DONE], "result that follows no call"),
        ([ASK, calls(ADD), *RESULTS, DONE], "result that follows no call"),
        ([ASK, calls(ADD), DONE], "call of `add` has no result"),
        ([ASK, calls(ADD), ASK, DONE], "call of `add` has no result"),
        ([ASK, calls(ADD, FIND), RESULTS[1], DONE], "call of `add` has no result"),
        ([ASK, calls(ADD, FIND), RESULTS[0], RESULTS[0], DONE], "result for the call a, but no call"),
        ([calls(ADD), RESULTS[0], DONE], "must end with a user turn"),
        ([ASK, calls({"name": "add", "arguments": '{"a": '})], r"`add\.arguments` is not JSON"),
        ([ASK, calls({"name": "add", "arguments": [1]})], r"`add\.arguments` must be an object"),
        ([ASK, calls({"name": "add", "arguments": {"a": "\ud83d"}})], "half of a character"),
        ([ASK, {"role": "assistant", "tool_calls": [""]}], "`tool_calls` must be an object"),
        ([ASK, turn("tool_call", '{"arguments": {}}')], "needs a `name`"),
        ([ASK, turn("tool_call", "add(1, 2)")], "`tool_call` is not JSON"),
        ([ASK | {"tool_calls": [ADD]}, DONE], "Only the assistant calls tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_calls_and_results_that_do_not_pair_are_a_bad_row(messages, message):
    with pytest.raises(OmniError, match=rf"(?s)rows\.jsonl.*{message}"):
        first({"messages": messages})


def test_demonstrations_for_one_question_are_held_out_together():
    names = [write(f"{number}.bmp", picture(number)._data).name for number in range(3)]
    looks = [ASK, calls(ADD, content="Looking."), reply("a", "See <image>"), DONE]
    asked = [turn("user", "<image>Go."), *looks[1:]]
    rows = [(asked, [0, 1]), (asked, [0, 2]), ([asked[0], DONE], [0]), (asked, [1, 2])]
    path = write_jsonl("rows.jsonl", [{"messages": chat, "images": [names[n] for n in shown]} for chat, shown in rows])
    keys = open_source("test", DatasetSettings(str(path)), "train").census.keys
    assert keys[0] == keys[1] == keys[2] != keys[3]


def test_a_supervised_step_learns_the_calls_and_the_answer_and_nothing_of_the_results(checkpoint):
    crop = [{"type": "text", "text": "SECRET"}, {"type": "image", "image": write("crop.bmp", picture()._data).name}]
    rows = [{"messages": [ASK, calls(ADD), reply("a", crop), DONE]}, {"messages": [ASK, calls(FIND)]}]
    path = write_jsonl("rows.jsonl", [row | {"tools": TOOLS} for row in rows])
    module = SFT(checkpoint("omni"))
    quiet_trainer(max_steps=1).fit(module, PromptDataModule(str(path), prompts_per_step=2, val_fraction=0))

    policy = load_policy(checkpoint("omni"))
    decode = policy.family.tokenizer.decode
    samples = [sample for row in opened(path) for sample in conversation_samples(Encoder(policy, 4096, 1), row)]
    taught = [decode(sample.targets) for sample in samples]
    assert "SECRET" in decode(samples[0].tail.ids) and samples[0].tail.is_media.any()
    assert re.fullmatch(r"[^|]*add[^|]*<\|im_end\|>[^|]*Done\.<\|im_end\|>", taught[0])
    assert re.fullmatch(r"[^|]*find[^|]*Köln[^|]*<\|im_end\|>", taught[1])
    assert "SECRET" not in taught[0] and "<image>" not in taught[0]
    with torch.no_grad():
        log_probs = torch.cat([policy(plain_batch([sample])) for sample in samples])
    assert module.latest_metrics["train/loss"] == pytest.approx(-log_probs.mean().item(), rel=1e-5)
