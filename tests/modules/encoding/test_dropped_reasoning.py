"""A demonstration's reasoning is taught even if the template drops it from the last turn."""

from dataclasses import replace

import pytest

from omni.modules import OmniError
from omni.modules.encoding.conversations import conversation_samples
from omni.modules.encoding.encoder import Encoder
from omni.modules.types.prompts import Message
from tests.helpers import load_policy, picture, prompt

# Like the templates of Qwen3-Omni, Gemma 4 and DeepSeek-R1, it keeps only what follows the thinking.
DROPPING = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
    "{{ p.text.split('</think>')[-1].split('<channel|>')[-1].lstrip() if p.type == 'text' else '<|image_pad|>' }}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{{ opening }}{% endif %}"
)
QUESTION = Message("user", (picture(), "Which?"))
REASONED = "<think>\nIt is round.\n</think>\n\nA ball"
IN_A_CHANNEL = "<|channel>thought\nIt is round.\n<channel|>A ball"


@pytest.fixture(scope="module")
def encoder(checkpoint):
    return Encoder(load_policy(checkpoint("qwen3-vl"), chat_template=DROPPING), 512, 1)


def samples(encoder, response, messages=(QUESTION,), opening=""):
    row = replace(prompt(messages), response=response, template_kwargs={"opening": opening})
    return conversation_samples(encoder, row)


def taught(encoder, *arguments, **options):
    return [encoder.family.tokenizer.decode(sample.targets) for sample in samples(encoder, *arguments, **options)]


@pytest.mark.parametrize("response", [REASONED, IN_A_CHANNEL, "<think>ball</think>A ball", "A ball"])
def test_the_whole_response_is_taught_after_the_prompt_of_generation(encoder, response):
    assert taught(encoder, response) == [f"{response}<end>"]
    (sample,) = samples(encoder, response)
    assert sample.tail.ids[~sample.is_target].equal(encoder.encode([QUESTION], {"opening": ""}).ids)


def test_thinking_that_the_prompt_opens_is_not_opened_again(encoder):
    assert taught(encoder, REASONED, opening="<think>\n") == ["It is round.\n</think>\n\nA ball<end>"]


def test_an_earlier_turn_is_taught_with_its_reasoning_and_then_read_without(encoder):
    messages = (QUESTION, Message("assistant", (REASONED,)), Message("user", ("Sure?",)))
    assert taught(encoder, "Yes", messages) == ["Yes<end>", f"{REASONED}<end>"]
    assert "round" not in samples(encoder, "Yes", messages)[0].tail.text


def test_reasoning_after_a_prompt_that_closes_the_channel_is_refused(encoder):
    with pytest.raises(OmniError, match="closes the thinking in the prompt"):
        samples(encoder, IN_A_CHANNEL, opening="<channel|>")


def test_a_row_whose_reasoning_fills_the_context_is_dropped(encoder):
    assert samples(encoder, f"<think>{'Hm. ' * 200}</think>A ball") is None
