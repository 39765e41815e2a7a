"""A pass of the policy against the model's own, and a shared prompt against one sample at a time."""

from dataclasses import replace
from functools import lru_cache

import pytest
import torch

from omni.modules.families.loading import FAMILIES
from omni.modules.policy.batching import packed_batch, plain_batch, shared_batch
from omni.modules.types.samples import Branches
from tests.conformance import cells, reference
from tests.conformance.prompts import turn
from tests.conformance.reference import CLEARLY, TOLERANCE, distance, logprobs
from tests.helpers import assert_same_gradients, encode, gradients_of, load_policy, sample
from tests.tiny import MODELS
from tests.tiny.general import auto_inputs
from tests.tiny.model import CHECKS, MEDIA


@pytest.fixture(scope="module")
def policy_of(checkpoint):
    return lru_cache(None)(lambda kind: load_policy(checkpoint(kind), **MODELS[kind].settings))


@pytest.fixture(scope="module")
def own_model_of(checkpoint):
    return lru_cache(1)(lambda kind: reference.own_model(kind, checkpoint(kind)))


def test_no_family_is_left_out():
    assert {model.family for model in MODELS.values()} == {family.__name__ for family in FAMILIES}


def test_the_list_names_only_checks_and_media_that_there_are():
    assert {kind for kinds in cells.SAMPLE.values() for kind in kinds} <= MODELS.keys()
    for model in MODELS.values():
        assert set(model.media) <= set(MEDIA)
        assert set(model.gaps) <= {*CHECKS, *(f"{check}: {medium}" for check in CHECKS for medium in model.media)}


def test_the_manuals_table_is_that_of_the_list():
    assert cells.TABLE.search(cells.PAGE.read_text())[0] == cells.table(), "run python -m tests.conformance.cells"


@pytest.mark.parametrize("kind", cells.models_for("forward"))
def test_the_list_tells_the_family_and_all_that_it_takes(policy_of, kind):
    policy = policy_of(kind)
    family = policy.family
    model = MODELS[kind]
    assert type(family).__name__ == model.family
    assert policy.can_share_prompts == ("shared prompt" not in model.gaps)
    marks = {"image": family.image_placeholder, "video": family.video_placeholder, "sound": family.audio_placeholder}
    assert {medium for medium, mark in marks.items() if mark} == marks.keys() & model.media


@pytest.mark.parametrize(("kind", "medium"), cells.cells_for("forward"))
def test_logprobs_equal_those_of_transformers(checkpoint, policy_of, own_model_of, kind, medium):
    policy = policy_of(kind)
    inputs = reference.own_inputs(kind, checkpoint(kind), turn(medium))
    encoded = reference.encoded_like(policy, turn(medium), inputs)
    expected = reference.own_logprobs(own_model_of(kind), inputs, policy.banned_ids)
    for make_batch in (plain_batch, shared_batch) if policy.can_share_prompts else (plain_batch,):
        assert distance(logprobs(policy, encoded, make_batch), expected) <= TOLERANCE

    assert distance(logprobs(policy, encode(policy, turn(medium, twin=True))), expected) > CLEARLY
    if any("Rotary" in type(module).__name__ for module in policy.decoder.modules()):
        misplaced = replace(encoded, positions=encoded.positions.flip(-1))
        assert distance(logprobs(policy, misplaced), expected) > CLEARLY


@pytest.mark.slow
def test_logprobs_equal_those_of_a_pretrained_model(checkpoint):
    """Its thirty layers round more than the tiny models' two."""
    policy = load_policy(checkpoint("smolvlm"), processor_kwargs={"do_image_splitting": False})
    inputs = auto_inputs(checkpoint("smolvlm"), turn("image"), policy.settings)
    encoded = reference.encoded_like(policy, turn("image"), inputs)
    expected = reference.own_logprobs(policy.model, dict(inputs), policy.banned_ids)
    for make_batch in (plain_batch, shared_batch):
        torch.testing.assert_close(logprobs(policy, encoded, make_batch), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("kind", "medium"), cells.cells_for("shared prompt"))
def test_a_packed_row_gives_the_gradient_of_one_sample_at_a_time(policy_of, kind, medium):
    """It holds a sample that runs alone, and a group whose responses share their prompt."""
    policy = policy_of(kind)
    encoded = encode(policy, turn(medium))
    group = [sample(encoded, length) for length in (1, 2, 13)]
    alone = sample(encode(policy, turn(medium, twin=True)), 5)
    expected = gradients(policy, [plain_batch([item]) for item in (alone, *group)])
    packed = packed_batch([group], [alone])
    assert_same_gradients(gradients(policy, [packed]), expected)

    single, shared = packed.branches
    cut_off = replace(packed, branches=(single, Branches(0, (shared.prompt, *shared.responses))))
    with pytest.raises(AssertionError):
        assert_same_gradients(gradients(policy, [cut_off]), expected, CLEARLY)


def gradients(policy, batches):
    policy.zero_grad()
    with torch.enable_grad():
        for batch in batches:
            policy(batch).sum().backward()
    return gradients_of(policy)
