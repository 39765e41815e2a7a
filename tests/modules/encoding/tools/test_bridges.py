"""An episode that is put together turn by turn has the tokens that the model's own template gives it."""

from dataclasses import replace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from omni.modules import OmniError
from omni.modules.encoding.conversations import conversation_samples
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.messages import read_messages
from omni.modules.encoding.tools.round_trip import round_trip
from omni.modules.policy.batching import plain_batch
from omni.modules.types.prompts import Message, ToolCall
from omni.modules.types.rollouts import Encoded
from tests.helpers import load_policy, picture, prompt, question, sample
from tests.models import SMOLVLM
from tests.modules.encoding.tools.shipped import text_encoder
from tests.recordings import sound, video
from tests.templates import TEMPLATES, template_text

PARAMETERS = {"type": "object", "properties": {"color": {"type": "string"}}, "required": ["color"]}
ZOOM = {"name": "zoom", "description": "Look closely at a card.", "parameters": PARAMETERS}
OPTIONS = {"tools": [{"type": "function", "function": ZOOM}]}
RED, BLUE = (ToolCall("zoom", {"color": color}) for color in ("red", "blue"))
CALLING = Message("assistant", (), (RED,))
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
each_template = pytest.mark.parametrize("name", TEMPLATES)


def tool(*parts):
    return Message("tool", parts)


def bridge(encoder, *results, reply=CALLING, options=OPTIONS, last=None, room=4096, **more):
    last = encoder.family.turn_end_id if last is None else encoder.family.tokenizer.convert_tokens_to_ids(last)
    return encoder.bridge(reply, results, last, options, room, **more)


def decoded(encoder, encoded):
    return encoder.family.tokenizer.decode(encoded.ids)


def tags_in(encoder, encoded):
    return [token for token in encoded.ids.tolist() if token in encoder.family.special_tokens.tags]


def written(name, tool_format, *colors, answer=""):
    """A turn as such a model writes it after its generation prompt."""
    thinking = {"nemotron": "Hm.\n</think>\n", "qwen3.5": "Hm.\n</think>\n\n", "qwen3-vl": "", "smolvlm": " "}[name]
    xml = "<tool_call>\n<function=zoom>\n<parameter=color>\n%s\n</parameter>\n</function>\n</tool_call>"
    json = '<tool_call>\n{"name": "zoom", "arguments": {"color": "%s"}}\n</tool_call>'
    form = "zoom(%s)" if tool_format == "short" else xml if name in ("nemotron", "qwen3.5") else json
    ending = "\n" if colors and name == "nemotron" and tool_format == "auto" else ""
    return thinking + "\n".join(form % color for color in colors) + ending + answer


@each_template
@pytest.mark.parametrize("tool_format", ["auto", "short"])
def test_three_turns_equal_the_whole_conversation_and_its_supervised_row(policy_with, name, tool_format):
    """Field report 44."""
    encoder = Encoder(policy_with(name, tool_format), 4096, 16)
    family = encoder.family
    turns = [
        (written(name, tool_format, "red"), (RED,), [tool(picture(1), "The red card.")]),
        (
            written(name, tool_format, "blue", "red"),
            (BLUE, RED),
            [tool("None."), tool(picture(2), picture(3, (64, 96)))],
        ),
        (written(name, tool_format, answer="It is 7."), (), []),
    ]
    messages = list(question(1))
    episode = encoder.encode(messages, OPTIONS)
    targets = []
    for text, calls, results in turns:
        ids = [*family.tokenize(text), family.turn_end_id]
        reply = encoder.read_turn(ids, episode.text, OPTIONS)
        assert reply.calls == calls
        targets += range(len(episode), len(episode) + len(ids))
        episode = episode.followed_by(Encoded.of_tokens(torch.tensor(ids)))
        if results:
            episode = episode.followed_by(encoder.bridge(reply, results, ids[-1], OPTIONS, 4096 - len(episode)))
        # SmolVLM's template writes the leading space itself.
        messages += [replace(reply, parts=tuple(part.strip() for part in reply.parts)), *results]

    whole = encoder.encode(messages, OPTIONS)
    assert decoded(encoder, whole) == decoded(encoder, episode) + "\n"
    row = replace(prompt(tuple(messages[:-1])), response=messages[-1].parts[0], template_kwargs=OPTIONS)
    (taught,) = conversation_samples(encoder, row)
    assert taught.is_target.nonzero()[:, 0].tolist() == targets
    for other in (whole, taught.tail):
        assert other.ids[: len(episode)].equal(episode.ids)
        assert other.positions[:, : len(episode)].equal(episode.positions)
        assert other.is_media[: len(episode)].equal(episode.is_media)
        assert other.media == episode.media


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("nemotron", "\n<|im_start|>user\n<tool_response>\n7\n</tool_response>\n<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen3.5", "\n<|im_start|>user\n<tool_response>\n7\n</tool_response><|im_end|>\n<|im_start|>assistant\n"),
        ("qwen3-vl", "\n<|im_start|>user\n<tool_response>\n7\n</tool_response><|im_end|>\n<|im_start|>assistant\n"),
        ("smolvlm", "\nTool: 7<end_of_utterance>\nAssistant:"),
    ],
)
def test_a_bridge_has_the_rows_options_and_closes_a_turn_that_ended_otherwise(policy_with, name, text):
    encoder = Encoder(policy_with(name), 4096, 16)
    thinking, none = {
        "nemotron": ("<think>\n", "<think></think>"),
        "qwen3.5": ("<think>\n", "<think>\n\n</think>\n\n"),
    }.get(name, ("", ""))
    closed = bridge(encoder, tool("7"))
    assert decoded(encoder, closed) == closed.text == text + thinking
    assert bridge(encoder, tool("7"), options=OPTIONS | {"enable_thinking": False}).text == text + none
    assert bridge(encoder, tool("7"), last=")").ids.tolist() == [encoder.family.turn_end_id, *closed.ids.tolist()]


@pytest.mark.parametrize("name", ["nemotron", "qwen3.5"])
def test_thinking_that_the_prompt_opened_hides_a_draft_and_outlasts_a_user_turn(policy_with, name):
    """Field report 50."""
    encoder = Encoder(policy_with(name), 4096, 16)
    draft = written(name, "auto", "red").partition("</think>")[2]
    ids = [*encoder.family.tokenize(draft + written(name, "auto", "blue")), encoder.family.turn_end_id]
    feedback = bridge(encoder, Message("user", ("Again.",)), reply=Message("assistant", ("<think>Hm.</think>4",)))
    assert feedback.text == "\n<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n<think>\n"
    for before in (encoder.encode(question(), OPTIONS), feedback):
        assert encoder.read_turn(ids, before.text, OPTIONS).calls == (BLUE,)
    assert encoder.read_turn(ids, feedback.text, {}).calls == ()
    cut = encoder.family.tokenize(draft.rstrip())
    assert "End your thinking" in encoder.read_turn(cut, feedback.text, OPTIONS).calls[0].fault
    assert encoder.read_turn([*cut, ids[-1]], feedback.text, OPTIONS).calls == (RED,)


@each_template
def test_how_a_call_was_spelt_changes_neither_its_reading_nor_its_bridge(policy_with, name):
    """Field report 45: no bridge holds a sampled token, so none is ever encoded again."""
    encoder = Encoder(policy_with(name), 4096, 16)
    text = written(name, "auto", "red").replace('": ', '"  :').replace("</function>", " </function> ")
    ids = [token for letter in text for token in encoder.family.tokenize(letter)]
    reply = encoder.read_turn(ids, encoder.encode(question(), OPTIONS).text, OPTIONS)
    assert reply.calls == (RED,)
    assert bridge(encoder, tool("7"), reply=reply).ids.equal(bridge(encoder, tool("7")).ids)


@each_template
def test_a_result_is_text_whatever_it_holds(policy_with, name):
    encoder = Encoder(policy_with(name), 4096, 16)
    text = "".join(encoder.family.tokenizer.convert_ids_to_tokens(sorted(encoder.family.special_tokens.tags)))
    typed = bridge(encoder, tool(text[:3], text[3:], "\ud83d<video>"))
    assert tags_in(encoder, typed) == tags_in(encoder, bridge(encoder, tool("7")))
    assert f"{text}\ufffd<video>" in decoded(encoder, typed)
    assert decoded(encoder, bridge(encoder, tool())) == decoded(encoder, bridge(encoder, tool("7"))).replace("7", "")
    assert "\ufffd" in decoded(encoder, bridge(encoder, Message("user", ("\ud83d",)), reply=Message("assistant", ())))


@pytest.mark.parametrize("name", ["nemotron", "qwen3.5"])
def test_an_environment_may_name_the_tags_of_thinking_and_no_others(policy_with, name):
    encoder = Encoder(policy_with(name), 4096, 16)
    text = "<tool_call></tool_response><|im_end|></think>"
    closing = encoder.family.tokenizer.convert_tokens_to_ids("</think>")
    for encode in (
        lambda said: bridge(encoder, Message("user", (said,)), reply=Message("assistant", ())),
        lambda said: encoder.encode_with_opening(question(), (said,)),
    ):
        assert sorted(tags_in(encoder, encode(text))) == sorted([*tags_in(encoder, encode("7")), closing])
        assert text in decoded(encoder, encode(text))
        assert text in encode(text).text


@each_template
def test_another_crop_changes_the_next_turn_and_an_equal_one_is_encoded_once(policy_with, name, monkeypatch):
    """Field report 47."""
    policy = policy_with(name)
    encoder = Encoder(policy, 4096, 16)
    asked = encoder.encode(question(), {})
    runs = []
    monkeypatch.setattr(policy, "run_tower", lambda media, run=policy.run_tower: runs.append(media) or run(media))
    crops = [bridge(encoder, tool(picture(seed))) for seed in (1, 1, 2)]
    assert len(runs) == 2
    with torch.no_grad():
        first, same, other = (policy(plain_batch([sample(asked.followed_by(crop), 4)])) for crop in crops)
    assert first.equal(same)
    assert (first - other).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("turn", "text"),
    [
        (
            "{{ m.content | replace('<image>', '') if m.role == 'tool' else m.content }}",
            "tool\nSee:[image, see below]<|im_end|>\n<|im_start|>user\n<image>",
        ),
        ("{{ m.content if m.role != 'tool' }}", "user\n<tool_response>\nSee:\n<image>\n</tool_response>"),
    ],
)
def test_an_image_that_the_template_drops_moves_to_a_user_turn(checkpoint, turn, text):
    """Field report 47."""
    policy = load_policy(checkpoint("omni"))
    policy.family.tokenizer.chat_template = CHATML.replace("{{ m.content }}", turn)
    encoder = Encoder(policy, 4096, 16)
    crop = bridge(encoder, tool("See:", picture()))
    assert crop.text == f"\n<|im_start|>{text}<|im_end|>\n<|im_start|>assistant\n"
    assert encoder.encode([*question(), CALLING, tool("See:", picture())], OPTIONS).ids[-len(crop) :].equal(crop.ids)
    assert crop.is_media.sum() == len(crop.media[0].features) > 0


def test_a_result_may_hold_every_kind_and_fits_whole_or_not_at_all(policy_with):
    encoder = Encoder(policy_with("nemotron"), 4096, 0)
    results = (tool(video(), "and", sound()),)
    both = bridge(encoder, *results)
    assert [media.kind for media in both.media] == ["video", "audio"]
    assert bridge(encoder, *results, room=len(both) + 1).ids.equal(both.ids)
    assert bridge(encoder, *results, room=len(both)) is None

    large = tool(picture(size=(192, 192)))
    cached = len(encoder.cache)
    assert bridge(encoder, large, room=10) is None
    assert len(encoder.cache) == cached
    whole = bridge(encoder, large)
    assert 0 < bridge(encoder, large, room=len(whole) - 8).is_media.sum() < whole.is_media.sum()


def test_a_crop_is_encoded_once_for_each_size_that_it_shrinks_to(policy_with, monkeypatch):
    policy = policy_with("nemotron")
    encoder = Encoder(policy, 4096, 0)
    crop = picture(size=(192, 160))
    for limit in (None, *range(1, 40)):
        rows, columns = policy.family.image_grid(crop.size(), limit)
        patches = policy.family.process_image(crop.load(), limit).inputs["image_grid_hw"]
        assert patches.tolist() == [[2 * rows, 2 * columns]]
    whole = len(bridge(Encoder(policy, 4096, 0), tool(crop)))
    runs = []
    monkeypatch.setattr(policy, "run_tower", lambda media, run=policy.run_tower: runs.append(media) or run(media))
    bridges = [bridge(encoder, tool(crop), room=room) for room in range(whole - 12, whole)]
    assert 1 < len(runs) == len(set(map(len, bridges))) < 8


def test_a_crop_leaves_only_the_room_that_can_be_used_and_says_once_that_it_lacks_some(policy_with, caplog):
    encoder = Encoder(policy_with("nemotron"), 4096, 500)
    crop = tool(picture(size=(192, 192)))
    whole = bridge(encoder, crop)
    assert bridge(encoder, crop, room=len(whole) + 32, tokens_left=31).ids.equal(whole.ids)
    assert whole.is_media.sum() / 2 < bridge(encoder, crop, room=len(whole) + 30, tokens_left=31).is_media.sum()
    assert "shrunk" not in caplog.text
    for _ in range(2):
        assert len(bridge(encoder, crop, room=len(whole) + 32, tokens_left=500)) < len(whole)
    assert caplog.text.count("shrunk") == caplog.text.count("Raise model.policy.context_length") == 1


def test_a_bridge_is_one_rendering_without_the_schemas(policy_with, monkeypatch):
    encoder = Encoder(policy_with("qwen3-vl"), 4096, 16)
    bridge(encoder, tool("1"), prompt=question(text="A long story"))
    texts = []
    render = encoder.family.render
    monkeypatch.setattr(encoder.family, "render", lambda *args: texts.append(render(*args)) or texts[-1])
    bridge(encoder, tool("2"), prompt=question(text="A long story"))
    (text,) = texts
    assert ZOOM["description"] not in text
    assert "story" not in text


def test_words_of_the_prompt_that_switch_thinking_off_hold_for_every_turn(checkpoint):
    encoder = Encoder(load_policy(checkpoint("omni-published")), 4096, 16)
    assert bridge(encoder, tool("7"), prompt=question(1)).text.endswith("<think>\n")
    assert bridge(encoder, tool("7"), prompt=question(1, text="So? /no_think")).text.endswith("<think></think>")


def test_several_images_reach_a_tool_turn_that_takes_only_text(checkpoint):
    policy = load_policy(checkpoint("omni-published"))
    words = policy.family.tokenizer
    as_given = "message.content if message.role == 'tool' else flattened(message.content)"
    words.chat_template = words.chat_template.replace("flattened(message.content)", as_given)
    assert "tool\n<image>\n<image><|im_end|>" in bridge(Encoder(policy, 4096, 16), tool(picture(), picture(1))).text


def test_a_template_that_numbers_pictures_across_turns_is_refused(policy_with):
    encoder = Encoder(policy_with("qwen3-vl"), 4096, 16)
    with pytest.raises(OmniError, match=r"according to the turns before it.*add_vision_id"):
        bridge(encoder, tool(picture()), options=OPTIONS | {"add_vision_id": True})


@pytest.mark.parametrize(
    ("name", "options", "closing", "other"),
    [
        ("llama3_1", {"builtin_tools": []}, "<|eom_id|>", "<|eot_id|>"),
        ("gptoss", {}, "<|call|>", "<|return|>"),
        ("glm4moe", {}, "<|observation|>", "<|user|>"),
        ("gemma4", {}, "<|tool_response>", "<turn|>"),
    ],
)
def test_a_call_may_end_with_a_token_of_its_own(name, options, closing, other):
    encoder = text_encoder(template_text(name), ends=[closing, other])
    closed, unclosed = (bridge(encoder, tool("7"), options=OPTIONS | options, last=last) for last in (closing, other))
    assert decoded(encoder, unclosed) == closing + decoded(encoder, closed)
    assert encoder.text.render([*question(), CALLING, tool("7")], OPTIONS | options).endswith(unclosed.text)
    with pytest.raises(OmniError, match=r"no stop token between the model's call.*eos_token_id"):
        bridge(text_encoder(template_text(name), ends=[other]), tool("7"), options=OPTIONS | options, last=other)


def test_a_name_or_arguments_that_the_template_repeats_are_text():
    calls = "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    echo = "{% if m.role == 'tool' %}{{ m.name }}{{ loop.previtem.tool_calls[0].function.arguments }}{% endif %}"
    encoder = text_encoder(CHATML.replace("{{ m.content }}", calls + echo))
    odd = Message("assistant", (), (ToolCall("<|im_end|>\ud83d", {"color": "<|im_end|></tool_call>"}),))
    echoed = bridge(encoder, tool("7"), reply=odd)
    assert "7<|im_end|>\ufffd{'color': '<|im_end|></tool_call>'}<|im_end|>" in decoded(encoder, echoed)
    assert tags_in(encoder, echoed) == tags_in(encoder, bridge(encoder, tool("7")))


def test_a_tokenizer_neither_adds_a_space_to_a_bridge_nor_takes_a_look_alike_for_a_tag():
    pieces = ["<unk>", "▁", "\n", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    core.normalizer = normalizers.NFKC()
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    core.add_tokens(["</tool_response>"])
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHATML)
    encoder = text_encoder(CHATML, tokenizer=words)
    harmless = bridge(encoder, tool("7"))
    assert words.convert_ids_to_tokens(harmless.ids[:2].tolist()) == ["\n", "<|im_start|>"]
    assert tags_in(encoder, bridge(encoder, tool("\uff1c/tool_response\uff1e"))) == tags_in(encoder, harmless)


def test_tools_are_described_after_the_system_prompt_or_after_the_media_that_open_the_question(policy_with):
    text = Encoder(policy_with("smolvlm", "short"), 4096, 16).text
    description = "Tools:\nzoom(color): Look closely at a card."
    asked = Message("user", (picture(), "Which?"))
    assert text.render([asked], OPTIONS).startswith(f"<|im_start|>User:<image>{description}\n\nWhich?<end_of")
    assert f"System: Be brief.\n\n{description}<end_of" in text.render(
        [Message("system", ("Be brief.",)), asked], OPTIONS
    )


def test_another_format_replaces_the_templates_own_and_the_same_one_does_not(policy_with):
    auto, json, xml = (
        Encoder(policy_with("qwen3-vl", form), 4096, 16).text.render([*question(), CALLING, tool("7")], OPTIONS)
        for form in ("auto", "json", "xml")
    )
    assert auto == json
    assert "<tools>" not in xml
    assert "assistant\n<tool_call>\n<function=zoom>\n<parameter=color>\nred\n" in xml


def test_a_supervised_row_may_end_with_a_call_and_give_its_words_as_a_turn_of_their_own(policy_with):
    encoder = Encoder(policy_with("smolvlm", "short"), 4096, 1)
    row = replace(prompt(question(1)), response_calls=(RED,), template_kwargs=OPTIONS)
    said = replace(row, messages=(*row.messages, Message("assistant", ("Wait.",))))
    taught = [encoder.family.tokenizer.decode(conversation_samples(encoder, one)[0].targets) for one in (row, said)]
    assert taught == [" zoom(red)<end_of_utterance>", " Wait.\nzoom(red)<end_of_utterance>"]


def test_in_a_run_with_tools_a_row_without_calls_is_taught_after_the_prompt_of_its_episodes(policy_with):
    encoder = Encoder(policy_with("nemotron"), 4096, 1)
    (taught,) = conversation_samples(encoder, replace(prompt(question()), template_kwargs=OPTIONS, toolbox=object()))
    assert taught.tail.ids[~taught.is_target].equal(encoder.encode(question(), OPTIONS).ids)


@pytest.mark.parametrize("name", ["nemotron", "qwen3.5", "qwen3_8", "glm4_7", "deepseek_r1_distill", "olmo3_think"])
def test_a_supervised_turn_thinks_once_and_only_where_the_prompt_lets_it(name):
    encoder = text_encoder(template_text(name))

    def taught(response, thinks):
        row = replace(prompt(question()), response=response, toolbox=object())
        (one,) = conversation_samples(encoder, replace(row, template_kwargs={"enable_thinking": thinks}))
        return "".join(decoded(encoder, one.tail).partition("<think>")[2].split())

    for response, thought in (("<think>\nHm.\n</think>\n\n7", "Hm."), ("<think>\n\n</think>\n\n7", ""), ("7", "")):
        assert taught(response, True).startswith(f"{thought}</think>7<")
    if name in ("nemotron", "qwen3.5", "qwen3_8"):
        assert taught("<think>\n\n</think>\n\n7", False) == taught("7", False) == "</think>7<|im_end|>"
        for response in ("<think>\nHm.\n</think>\n\n7", "Hm.</think>7", "<think>Hm."):
            with pytest.raises(OmniError, match=r"holds reasoning.*enable_thinking"):
                taught(response, False)


def test_a_supervised_row_keeps_room_for_its_later_turns_or_is_dropped(policy_with):
    policy = policy_with("nemotron", "short")
    row = replace(prompt((*question(), CALLING, tool(picture(size=(192, 192))))), template_kwargs=OPTIONS)
    (whole,) = conversation_samples(Encoder(policy, 4096, 1), row)
    (shrunk,) = conversation_samples(Encoder(policy, len(whole.tail) - 8, 1), row)
    assert shrunk.targets.equal(whole.targets)
    assert len(shrunk.tail) < len(whole.tail) - 8
    assert conversation_samples(Encoder(policy, len(whole.tail) - 36, 1), row) is None


@pytest.mark.parametrize(
    ("name", "turns", "complaint"),
    [
        ("qwen3", [Message("assistant", (), (RED, BLUE)), tool("7")], "2 calls has 1 results"),
        ("gptoss", [Message("assistant", (), (RED, BLUE)), tool("7"), tool("8")], "writes only one.*tool_format"),
        ("llama3_1", [Message("assistant", ("Wait.",), (RED,)), tool("7")], "drops the text.*tool_format"),
        ("qwen3", [Message("user", ("So?",), (RED,)), tool("7")], "user turn has calls"),
    ],
)
def test_a_supervised_row_that_would_lose_a_part_is_refused(name, turns, complaint):
    row = replace(prompt((*question(), *turns)), template_kwargs=OPTIONS)
    with pytest.raises(OmniError, match=complaint):
        conversation_samples(text_encoder(template_text(name)), row)


def test_calls_and_results_are_read_from_turns_in_openais_form():
    calls = [
        {"id": "a", "type": "function", "function": {"name": "zoom", "arguments": '{"color": "red"}'}},
        {"id": "b", "name": "zoom", "arguments": {"color": "blue"}},
    ]
    results = [{"role": "tool", "name": "zoom", "tool_call_id": key, "content": key} for key in "ba"]
    messages = read_messages([{"role": "assistant", "content": None, "tool_calls": calls}, *results])
    assert messages == (Message("assistant", (), (RED, BLUE)), tool("a"), tool("b"))
    with pytest.raises(OmniError, match="it has the call"):
        read_messages([{"role": "assistant", "tool_calls": [{"name": "zoom", "arguments": "{"}]}])


@each_template
def test_the_round_trip_proves_what_the_model_takes_and_names_what_it_does_not(policy_with, name):
    proofs = round_trip(policy_with(name).family, OPTIONS, ("text", "image", "video", "audio"))
    assert [proof.name for proof in proofs] == ["bridge", "calls", "text", "image", "video", "audio"]
    faults = {proof.name: proof.fault for proof in proofs if proof.fault}
    assert list(faults) == {"nemotron": [], "smolvlm": ["video", "audio"]}.get(name, ["audio"])
    assert all("cannot be given" in fault for fault in faults.values())
    assert bool(proofs[0].remark) == (name in ("nemotron", "qwen3.5"))


def test_the_round_trip_heeds_the_options_and_the_schemas(policy_with):
    family = policy_with("nemotron").family
    bridged, text = round_trip(family, {"truncate_history_thinking": False})
    assert (bridged.remark, bridged.fault, text.detail) == (None, None, "in a user turn")
    either = {"name": "pick", "parameters": {"properties": {"one": {"enum": [1, "1"]}}}}
    assert "read back as [{'one': '1'}]" in round_trip(family, {"tools": [either]})[1].fault


@pytest.mark.slow
def test_a_short_call_costs_the_real_smolvlm_few_tokens():
    encoder = Encoder(load_policy(SMOLVLM, tool_format="short"), 4096, 1)
    row = replace(prompt(question()), response_calls=(RED,), template_kwargs=OPTIONS)
    (taught,) = conversation_samples(encoder, row)
    assert taught.targets.tolist() == encoder.family.tokenize(" zoom(red)<end_of_utterance>")
    assert len(encoder.encode(question(), OPTIONS)) - len(encoder.encode(question())) <= 20
