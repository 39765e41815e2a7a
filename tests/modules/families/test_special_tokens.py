"""Where a response ends, and what graders read of it."""

import shutil

import pytest

from omni.modules import OmniError, PolicySettings
from omni.modules.families.loading import load_family, read_family
from omni.modules.families.support import check_turn_end
from omni.modules.rollout.collector import opened_tag
from tests.helpers import load_policy

HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|constrain|>")
NEXT = "<|end|><|start|>assistant"


def template(end="<end>", start="{{ m.role }}: "):
    return "{% for m in messages %}" + start + "{{ m.content }}" + end + "{% endfor %}"


@pytest.fixture
def family_with(checkpoint):
    def build(special=(), chat_template=None, plain=()):
        family = read_family(checkpoint("llama"), PolicySettings())
        family.tokenizer.add_tokens(list(special), special_tokens=True)
        family.tokenizer.add_tokens(list(plain))
        family.tokenizer.chat_template = chat_template or template()
        return family

    return build


def graded(family, text, prompt=""):
    return family.response_text(family.tokenize(text), prompt)


@pytest.mark.parametrize(
    "tags",
    [
        ("<answer>", "</answer>"),
        ("◁think▷", "◁/think▷"),
        ("<|begin_of_box|>", "<|end_of_box|>"),
        ("<|object_ref_start|>", "<|object_ref_end|>"),
        ("<|det|>", "<|/det|>"),
        ("<tool_call>", "</tool_call>"),
        ("[TOOL_CALLS]", "[ARGS]"),
        ("<loc0012>", "<SEG>"),
        ("<text>", "</text>"),
        ("<p>", "</p>"),
    ],
)
def test_tokens_that_structure_a_response_survive(family_with, tags):
    text = "{}a{}b".format(*tags)
    assert graded(family_with(tags), text) == text


def test_control_tokens_and_ids_beyond_the_tokenizer_do_not(family_with):
    unused = ("<|assistant|>", "<|im_start|>", "<|end_of_text|>", "<|fim_pad|>", "<|reserved_special_token_4|>", "</s>")
    family = family_with([*unused, "[INST]", "[/INST]"], template("[/INST]<end>", "[INST]<Speaker>"), ["<Speaker>"])
    ids = family.tokenize("".join(unused) + "[INST]4<Speaker>2[/INST]<end>")
    assert family.response_text([5000, *ids, len(family.tokenizer)]) == "42"


@pytest.mark.parametrize(
    ("prompt", "written", "read"),
    [
        ("", f"<|channel|>analysis<|message|>5?{NEXT}<|channel|>final<|message|>4", "<think>5?</think>4"),
        ("", "<|channel|>final<|message|>4", "4"),
        ("", "<|channel|>analysis<|message|>It is 4", "<think>It is 4"),
        ("", f"<|channel|>analysis<|message|>It is 4{NEXT}", "<think>It is 4"),
        ("", f"<|channel|>analysis<|message|>a{NEXT}<|channel|>commentary<|message|>b", "<think>a\nb"),
        ("<|channel|>analysis<|message|>", f"a{NEXT}<|channel|>final<|message|>4", "<think>a</think>4"),
        ("<|channel|>final<|message|>", "4", "4"),
        (
            "",
            f"<|channel|>analysis<|message|>a{NEXT}<|channel|>commentary to=functions.f <|constrain|>json<|message|>1",
            "<think>a</think><|channel|>commentary to=functions.f <|constrain|>json<|message|>1",
        ),
        ("", f" to=self<|message|>a{NEXT} to=user<|message|>set to=4", "<think>a</think>set to=4"),
        ("", "<|channel>thought\na<channel|>4", "<think>\na</think>4"),
        ("<|channel>thought\n", "a<channel|>4", "<think>a</think>4"),
        ("<|channel>thought\n<channel|>", "4", "4"),
    ],
)
def test_channels_become_thinking_and_reply(family_with, prompt, written, read):
    chat = template("{{ '<|return|>' if loop.last else '<|end|>' }}", "<|start|>{{ m.role }}<|message|>")
    assert graded(family_with([*HARMONY, "<|channel>", "<channel|>"], chat), written, prompt) == read


@pytest.mark.parametrize("tag", ["<think>", "<answer>", "[THINK]", "<seed:think>", "<|begin_of_thought|>"])
def test_a_tag_that_the_response_is_to_close_is_carried_over(tag):
    assert opened_tag(f"assistant\n{tag}\n") == tag


@pytest.mark.parametrize(
    "tag", ["<AI>", "<assistant>", "<|assistant|>", "<|answer|>", "</think>", "<Falcon>", "[/INST]"]
)
def test_no_other_tag_is(tag):
    assert opened_tag(f"<think>{tag}", "4</assistant>") == ""


def test_a_tag_of_any_name_is_carried_over_once_the_response_closes_it():
    assert opened_tag("assistant: <sql>", "SELECT 1</sql>") == "<sql>"


@pytest.mark.parametrize(
    ("chat", "stops"),
    [
        (template("<|a|>\n"), ["<end>", "<|a|>"]),
        (template("<|a|>\n") + "<end>", ["<end>", "<|a|>"]),
        (template("<|a|><end>"), ["<end>"]),
        (template("\n</answer><|a|>"), ["<end>", "<|a|>"]),
        (template("{{ '<|a|>' if loop.last else '<|b|>' }}"), ["<end>", "<|a|>"]),
        (template("", "{{ '<|a|>' if m.role == 'user' else '<|b|>' }}"), ["<end>", "<|a|>"]),
        (template("\n\n"), ["<end>"]),
    ],
)
def test_the_token_that_ends_the_turn_stops_a_response(family_with, chat, stops):
    family = family_with(["<|a|>", "<|b|>", "</answer>"], chat)
    check_turn_end(family)
    assert family.tokenizer.convert_ids_to_tokens(family.stop_ids) == stops


@pytest.mark.parametrize(
    ("chat", "complaint"),
    [
        (template(" ### END"), "with ' ### END', which is no stop token.*eos_token"),
        ("{{ messages[0].content }}", "leaves out the assistant's words"),
        ("{{ raise_exception('no persona') }}", "no persona.*chat_template_kwargs"),
    ],
)
def test_an_unknown_end_is_refused_until_the_template_writes_one(checkpoint, tmp_path, chat, complaint):
    shutil.copytree(checkpoint("llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(chat)
    with pytest.raises(OmniError, match=complaint):
        load_family(str(tmp_path), PolicySettings())
    (tmp_path / "chat_template.jinja").write_text(template(" ### END{{ eos_token }}"))
    assert load_policy(str(tmp_path)).stop_ids == [256]
