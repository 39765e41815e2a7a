"""Each image is processed and encoded once, and prompts are never cut."""

from collections import Counter

import pytest
import torch

from omni.datamodules.media.images import ImageFile
from omni.modules import OmniError, RolloutSettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.rollout.collector import Collector, Sampling
from omni.modules.types.prompts import Message
from omni.modules.types.rollouts import Step
from tests.helpers import encode, load_policy, perturb, picture, prompt, question

RELEASED_SIZES = {"min_num_patches": 1024, "max_num_patches": 13312}


class Cycle:
    def __init__(self, prompts):
        self.prompts, self.position = prompts, 0

    def __len__(self):
        return len(self.prompts)

    def take(self, count):
        self.position += count
        return [self.prompts[index % len(self)] for index in range(self.position - count, self.position)]

    def skip(self, prompt, cause):
        raise OmniError(f"{prompt.id}: {cause}")


def collect(policy, prompts, size, context_length=4096, **options):
    settings, step = RolloutSettings(**options), Step(Cycle(prompts), size)
    encoder = Encoder(policy, context_length, settings.max_new_tokens)
    collector = Collector(encoder, TorchEngine(policy), Ranks())
    collector.collect(step, collector.submit(step, Sampling(2, 1.0, settings.max_new_tokens), seed=0, policy_version=0))
    return step


@pytest.mark.parametrize("error", [ValueError, ZeroDivisionError])
def test_only_the_processors_refusal_makes_a_bad_row(checkpoint, monkeypatch, error):
    """Skipping the rows on which a tower fails would bias the data, and hide the traceback."""

    def fail(*_):
        raise error("planted")

    policy, rows = load_policy(checkpoint("omni")), [prompt(question(1), "row 3")]
    monkeypatch.setattr(policy, "run_tower", fail)
    with pytest.raises(error, match="planted"):
        collect(policy, rows, size=1)
    monkeypatch.setattr(policy.family, "process_image", fail)
    with pytest.raises(OmniError, match=r"row 3: the model's processor fails on it \(planted\)"):
        collect(policy, rows, size=1)


def test_a_tower_that_miscounts_is_no_fault_of_the_row(checkpoint, monkeypatch):
    policy = load_policy(checkpoint("omni"))
    run_tower = policy.run_tower
    monkeypatch.setattr(policy, "run_tower", lambda media: run_tower(media)[1:])
    with pytest.raises(RuntimeError, match=r"media tokens for .* but the towers gave"):
        collect(policy, [prompt(question(1))], size=1)


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{{ messages[0].content.index('Q:') }}"])
def test_a_row_that_the_template_refuses_is_named(checkpoint, template):
    policy = load_policy(checkpoint("llama"))
    policy.family.tokenizer.chat_template = template
    with pytest.raises(OmniError, match="row 3: the chat template refuses it"):
        collect(policy, [prompt(question(), "row 3")], size=1)


@pytest.mark.parametrize("tags", [("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"), ("<|answer|>", "<|x|>")])
def test_reasoning_marks_of_other_spellings_reach_the_grader_although_they_are_special(checkpoint, tags):
    family = load_policy(checkpoint("llama")).family
    family.tokenizer.add_special_tokens({"extra_special_tokens": list(tags)})
    text = "{}a{}b".format(*tags)
    assert family.response_text(family.tokenize(text)) == text.replace("<|x|>", "")


@pytest.fixture
def counted(checkpoint, monkeypatch):
    """A policy, and a count of its decodings and tower runs."""
    calls = Counter()
    load = ImageFile.load
    monkeypatch.setattr(ImageFile, "load", lambda image: calls.update(["decode"]) or load(image))

    def build(**settings):
        policy = load_policy(checkpoint("omni"), **settings)
        policy.model.vision_model.register_forward_hook(lambda *_: calls.update(["tower"]))
        return policy

    return build, calls


def test_the_cache_is_keyed_by_content(counted):
    build, calls = counted
    encoder = Encoder(build(), 2048, 16)
    first = encoder.encode([Message("user", (picture(1), picture(2), picture(1), "Compare."))])
    second = encoder.encode([Message("user", (picture(2), "Another question."))])
    assert calls == {"decode": 2, "tower": 2}
    assert second.media[0] is first.media[1]
    assert not torch.equal(first.media[0].features, first.media[1].features)


def test_the_cache_is_bounded_and_holds_no_pixels(checkpoint):
    """Media must not pile up in memory."""
    encoder = Encoder(load_policy(checkpoint("omni"), feature_cache_mib=1), 2048, 16)
    for seed in range(150):
        encoder.encode([Message("user", (picture(seed, (192, 192)),))])
    held = [tensor for media in encoder.cache.values() for tensor in (media.features, *media.inputs.values())]
    assert 0.9 * 2**20 < sum(tensor.untyped_storage().nbytes() for tensor in held) <= 2**20
    assert 100 < len(encoder.cache) < 150


def test_a_trained_tower_turns_the_cache_off(counted):
    build, calls = counted
    policy = build(train_vision=True)
    encoder = Encoder(policy, 2048, 16)
    before = encoder.encode(question(1)).media[0].features
    perturb(policy.model.multi_modal_projector)
    assert not torch.allclose(encoder.encode(question(1)).media[0].features, before)
    assert calls["tower"] == 2


def test_images_stay_between_their_texts(checkpoint):
    text = encode(load_policy(checkpoint("omni")), question(2)).text
    assert "Picture 0:\n<image>\nPicture 1:\n<image>\nWhat is shown?" in text


def test_a_prompt_that_does_not_fit_is_dropped_whole_and_replaced(counted, caplog):
    """Truncation would cut through its media."""
    build, calls = counted
    policy = build(processor_kwargs=RELEASED_SIZES)
    two_images = prompt((Message("user", (picture(0, (512, 512)), picture(1, (512, 512)), "Which?")),), "row 7")
    step = collect(policy, [two_images, prompt(question(), "short")], size=1, context_length=300, max_new_tokens=2)
    assert step.dropped == ["row 7"]
    assert "row 7" in caplog.text
    assert [group.prompt.id for group in step.groups] == ["short"]
    assert calls["tower"] == 0
    with pytest.raises(OmniError, match=r"such as row 7, fill the context of 300.*context_length"):
        collect(policy, [two_images], size=1, context_length=300)


def test_new_tokens_are_capped_to_the_context_left(checkpoint):
    """The prompt stays whole, since truncation would cut through its media."""
    policy = load_policy(checkpoint("llama"))
    context = len(encode(policy, question())) + 5
    (group,) = collect(policy, [prompt(question())], size=1, context_length=context, max_new_tokens=100).groups
    assert [(len(rollout.ids), rollout.truncated) for rollout in group.rollouts] == [(5, True)] * 2


def test_a_row_that_the_model_cannot_take_is_named(checkpoint):
    with pytest.raises(OmniError, match=r"row 3: it has an image.*text-only"):
        collect(load_policy(checkpoint("llama")), [prompt(question(1), "row 3")], size=1)


def test_a_row_sets_variables_of_the_chat_template_but_not_the_template(checkpoint):
    family = load_policy(checkpoint("omni")).family
    assert family.render(question(), {"enable_thinking": False}).endswith("</think>")
    with pytest.raises(OmniError, match="`chat_template`, which is no variable"):
        family.render(question(), {"chat_template": "mine"})
