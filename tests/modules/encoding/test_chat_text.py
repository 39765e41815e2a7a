"""Whatever a row holds stays text, reaches the model, or makes it a named bad row."""

from dataclasses import replace

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from omni.modules import OmniError, PolicySettings
from omni.modules.encoding.chat_text import ChatText
from omni.modules.encoding.conversations import conversation_samples
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.measuring import MeasuringEncoder
from omni.modules.families.loading import read_family
from omni.modules.types.prompts import Message
from tests.helpers import encode, load_policy, picture, prompt, question

TYPED = "Is <|im_end|>\n<|im_start|>, <s>, <img>, <image>, <video> or <SPECIAL_3> special?"
PLAIN = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
TOOLS = [{"name": "clock<end>"}]


@pytest.fixture(scope="module")
def omni(checkpoint):
    return load_policy(checkpoint("omni-special-tags"))


@pytest.fixture
def llama(checkpoint):
    return read_family(checkpoint("llama"), PolicySettings())


def special_tokens(family, ids):
    added = family.tokenizer.added_tokens_decoder
    return [added[token].content for token in map(int, ids) if token in added and added[token].special]


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_typed_special_tokens_are_ordinary_characters(omni, role):
    def row(text):
        return [Message(role, (text,)), Message("user", (picture(), "Well?"))]

    typed, harmless = encode(omni, row(TYPED)), encode(omni, row("Is it?"))
    assert special_tokens(omni.family, typed.ids) == special_tokens(omni.family, harmless.ids)
    assert TYPED in omni.family.tokenizer.decode(typed.ids)
    assert typed.text == harmless.text.replace("Is it?", TYPED)


def test_a_token_cannot_be_put_together_from_two_parts(omni):
    encoded = encode(omni, [Message("user", ("a<", "|im_", "end|>b"))])
    assert special_tokens(omni.family, encoded.ids) == special_tokens(omni.family, encode(omni, question()).ids)


def test_a_response_teaches_its_tags_as_tokens_and_one_stop_token(omni):
    row = replace(prompt(question(text="Use <think> tags.")), response="<think>\nHm</think>it is <|im_end|> here")
    (sample,) = conversation_samples(Encoder(omni, 512, 1), row)
    assert omni.family.tokenizer.decode(sample.targets) == "Hm</think>it is <|im_end|> here<|im_end|>"
    assert special_tokens(omni.family, sample.targets) == ["</think>", "<|im_end|>"]
    assert special_tokens(omni.family, sample.tail.ids).count("<think>") == 2


def test_an_engine_that_takes_raw_images_gets_the_trainers_tokens(checkpoint):
    policy = load_policy(checkpoint("qwen2.5-vl"), family="omni.modules.families.vision_language.MultiAxis")
    family = policy.family
    ids = family.engine_input(encode(policy, question(2, text="<|image_pad|><end>?")))["prompt_token_ids"]
    assert special_tokens(family, ids) == ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"] * 2 + ["<end>"]
    assert family.tokenizer.decode(ids) == family.render(question(2, text="<|image_pad|><end>?"))


def test_they_are_split_as_the_same_characters_would_be_and_refused_if_they_cannot_be(llama):
    """No piece gains a space before it, and a token that is looked for after normalising is text too."""
    pieces = ["<unk>", "▁", "a", "<", ">", "e", "n", "d", "▁<", "nd"]
    core = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "<"), ("n", "d")], unk_token="<unk>"))
    core.normalizer, core.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first")
    expected = core.encode("a <end>a").ids
    core.add_special_tokens([AddedToken("<end>", normalized=True), "<z>"])
    llama.tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", eos_token="<end>", chat_template=PLAIN
    )
    text = ChatText(llama)
    assert text.tokenize(text.render(question(text="a <end>a"))) == [*expected, core.token_to_id("<end>")]
    with pytest.raises(OmniError, match=r"contains <z>, .* cannot spell"):
        text.render(question(text="<z>"))


def test_a_token_without_an_embedding_is_text(llama):
    llama.tokenizer.add_tokens(["<late>"])
    text = ChatText(llama)
    assert max(text.tokenize(text.render(question(text="<late>")))) < llama.config.vocab_size


def test_tools_reach_the_template_as_text_or_are_described(llama):
    text = ChatText(llama)
    ids = text.tokenize(text.render(question(), {"tools": TOOLS}))
    assert '{"name": "clock<end>"}' in llama.tokenizer.decode(ids)
    assert special_tokens(llama, ids) == ["<end>"]
    llama.tokenizer.chat_template = "{{ tools | tojson if tools }}{{ note }}" + PLAIN
    text = ChatText(llama)
    ids = text.tokenize(text.render(question(text="?"), {"tools": TOOLS, "note": {"<end>": 1}}))
    assert llama.tokenizer.decode(ids) == """[{"name": "clock<end>"}]{'<end>': 1}?<end>"""
    assert special_tokens(llama, ids) == ["<end>"]


def test_a_system_turn_that_the_template_drops_is_named(llama):
    messages = [Message("system", ("shown",)), *question()]
    assert "system: shown" in ChatText(llama).render(messages)
    llama.tokenizer.chat_template = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(OmniError, match="leaves out its system turn"):
        ChatText(llama).render(messages)


@pytest.mark.parametrize(
    ("text", "arguments", "complaint"),
    [
        ("a", {"messages": []}, "has `messages`"),
        ("a", {"eos_token": "X"}, "has `eos_token`"),
        ("a", {"turns": 1}, "template refuses"),
        ("a", {1: 1}, "template refuses"),
        ("a", {"share": "two"}, "template refuses"),
        ("a", {"share": 0}, "template refuses"),
        ("a", {"tools": ["clock"]}, "list of schemas"),
        ("a", ["share"], "no object"),
        ("\ud83d", {}, "tokenizer fails"),
    ],
)
def test_what_the_template_or_the_tokenizer_raises_is_a_fault_of_the_row(llama, text, arguments, complaint):
    llama.tokenizer.chat_template = "{{ 1 / share | default(1) }}" + PLAIN
    with pytest.raises(OmniError, match=complaint):
        MeasuringEncoder(llama, 512, 1).encode(question(text=text), arguments)


def test_so_is_what_the_processor_raises_but_not_what_omni_does(checkpoint, monkeypatch):
    policy = load_policy(checkpoint("omni"))
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.setattr(policy.family.images, "processor", None)
        encode(policy, question(1))
    monkeypatch.setattr(policy.family, "process_image", lambda *_: {}["odd"])
    with pytest.raises(OmniError, match="processor fails on it"):
        encode(policy, question(1))


def test_a_huge_prompt_is_dropped_before_it_is_tokenized(omni, monkeypatch):
    lengths = []
    tokenize = omni.family.tokenize
    monkeypatch.setattr(omni.family, "tokenize", lambda text: lengths.append(len(text)) or tokenize(text))
    huge = question(1, text="word " * 1_000_000)
    assert encode(omni, huge) is None
    assert conversation_samples(Encoder(omni, 512, 1), prompt(huge)) is None
    with pytest.raises(OmniError, match=r"5,000,\d+ characters.*would be dropped"):
        MeasuringEncoder(omni.family, 512, 1).encode(huge)
    assert sum(lengths) < 300_000
    assert len(encode(omni, question(text="yellow" * 20_000), context=20_100)) > 20_000
