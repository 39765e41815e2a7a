"""Filters and stop strings, from the options to what a run trains on."""

from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from omni.app.options.parser import parse_options
from omni.datamodules import PromptDataModule
from omni.modules import GRPO, LossSettings, OmniError, RolloutSettings
from omni.modules.engines.engine import Engine, Request
from omni.modules.engines.filtering import filtered
from omni.modules.engines.stopping import ended_at_stop
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.families.text.special_tokens import SpecialTokens
from omni.modules.settings.sampling import Filters
from tests.helpers import Recorder, encode, load_policy, question, quiet_trainer
from tests.modules.engines.sampling_checks import assert_filters_as_in_torch, assert_stop_strings_end_rollouts
from tests.modules.rollout.test_fast_path import WithGraphs


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        (Filters(top_k=2), 2),
        (Filters(top_k=4), 5),  # the last two tie
        (Filters(top_k=99), 5),
        (Filters(top_k=-1), 5),
        (Filters(top_p=0.69), 2),
        (Filters(top_p=0.71), 3),
        (Filters(top_p=1e-9), 1),
        (Filters(min_p=0.45), 3),
        (Filters(top_p=0.75, top_k=3), 2),  # of the 0.9 that is left, two hold 0.78
        (Filters(top_p=0.55, min_p=0.7), 1),  # of the 0.7 that is left, one holds 0.57
    ],
    ids=str,
)
def test_each_filter_works_on_what_the_one_before_has_left(filters, kept):
    descending = torch.tensor([0.4, 0.3, 0.2, 0.05, 0.05, 0.0])
    expected = descending * (torch.arange(6) < kept) / descending[:kept].sum()
    order = [3, 0, 5, 2, 4, 1]
    torch.testing.assert_close(filtered(descending[None, order].log(), filters)[0].exp(), expected[order])


def test_the_torch_engine_applies_each_requests_own_filters_and_stop_strings(checkpoint):
    policy = load_policy(checkpoint("omni"))
    assert_filters_as_in_torch(policy, TorchEngine(policy))
    assert_stop_strings_end_rollouts(policy, TorchEngine(policy), continues=True)


def test_a_rollout_that_is_cut_afterwards_keeps_the_routes_of_its_tokens(checkpoint):
    policy = load_policy(checkpoint("omni"))
    request = Request(encode(policy, question()), 8, 16, routes=True, seed=0, stop=("e",))
    stopped, whole = TorchEngine(policy).generate([request, replace(request, stop=())], 1.0, seed=0)
    assert [len(r.ids) for r in stopped] != [len(r.ids) for r in whole]
    for expected, rollout in zip(stopped, whole, strict=True):
        cut = ended_at_stop(request, rollout, policy.family)
        assert (cut.ids.tolist(), cut.truncated) == (expected.ids.tolist(), expected.truncated)
        assert torch.equal(cut.routes.response, expected.routes.response)


def test_a_space_at_the_start_of_a_response_is_seen_under_sentencepiece():
    core = Tokenizer(models.WordLevel({"▁a": 0, "▁Q": 1, ":": 2}))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    assert tokenizer.decode([1, 2]) == "Q:"
    assert SpecialTokens(tokenizer, (), ()).written_text([1, 99, 2]) == " Q:"


class OfTheFirstRelease(Engine):
    """It knows nothing of a request's later fields."""

    def __init__(self, policy):
        self.inner = TorchEngine(policy)

    def generate(self, requests, temperature, seed):
        known = [Request(each.prompt, each.count, each.max_new_tokens, seed=each.seed) for each in requests]
        return self.inner.generate(known, temperature, seed)


def fit(path, engine=TorchEngine, steps=1, validates=False, **rollout):
    settings = RolloutSettings(**{"group_size": 4, "max_new_tokens": 24} | rollout)
    module = GRPO(path, rollout=settings, loss=LossSettings(importance_correction=True, mask_truncated=True))
    module.start_engine = lambda: engine(module.policy)
    recorder = Recorder()
    data = PromptDataModule(prompts_per_step=2, max_val_prompts=4, val_fraction=0.05 * validates)
    quiet_trainer(max_steps=steps, callbacks=[recorder], num_sanity_val_steps=-1).fit(module, datamodule=data)
    return module, recorder, [r for step in recorder.steps for group in step.groups for r in group.rollouts]


def test_the_reward_reads_the_stop_string_and_an_older_engine_gives_the_same_run(checkpoint):
    _, recorder, rollouts = fit(checkpoint("omni"), stop=["red", "blue"])
    stopped = [rollout for rollout in rollouts if "red" in rollout.text or "blue" in rollout.text]
    assert 0 < len(stopped) < len(rollouts)
    assert all(rollout.text.endswith(("red", "blue")) and not rollout.truncated for rollout in stopped)
    assert recorder.metrics[0]["train/token_mult_prob_error"] < 1.001
    assert recorder.metrics[0]["train/masked_fraction"] == sum(r.truncated for r in rollouts) / len(rollouts)
    _, _, older = fit(checkpoint("omni"), OfTheFirstRelease, stop=["red", "blue"])
    assert [(r.ids.tolist(), r.text, r.truncated) for r in older] == [
        (r.ids.tolist(), r.text, r.truncated) for r in rollouts
    ]


def test_a_stop_string_across_the_seam_ends_a_rollout_that_was_carried_over(checkpoint):
    """Any two letters or digits stop it, so that some pair lies across a seam."""
    stop = [a + b for a in map(chr, range(32, 127)) for b in "abcdefghijklmnopqrstuvwxyz0123456789"]
    module, _, rollouts = fit(checkpoint("omni"), steps=6, stop=stop, carry_over=2.0)
    written = module.family.special_tokens.written_text
    assert not any(text in written(rollout.ids[:-1].tolist()) for rollout in rollouts for text in stop)
    at_seam = [r for r in rollouts if r.resumptions and r.resumptions[-1].after == len(r.ids) - 1 and not r.truncated]
    assert any(len(written(r.ids[-1:].tolist())) == 1 for r in at_seam)


def test_an_older_engine_is_refused_filters(checkpoint):
    with pytest.raises(OmniError, match=r"OfTheFirstRelease does not say that it applies top_k.*applies_filters"):
        fit(checkpoint("omni"), OfTheFirstRelease, val_top_k=5)


def test_only_validation_is_filtered_and_its_logprobs_are_no_fault_of_the_cuda_graphs(checkpoint, caplog):
    def engine(policy):
        engines.append(WithGraphs(policy, lambda engine: is_faulty and engine.has_graphs))
        return engines[-1]

    engines = []
    lengths = []
    for is_faulty, options in ((False, {"val_top_k": 1}), (True, {"val_top_k": 1}), (False, {"val_temperature": 0})):
        module, recorder, _ = fit(checkpoint("omni"), engine, validates=True, **options)
        assert engines[-1].has_graphs != is_faulty
        assert recorder.metrics[0]["train/token_mult_prob_error"] < 1.001
        lengths.append(module.val_means.compute())
    assert lengths[0] == lengths[1] == lengths[2]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("</answer>", ("</answer>",)),
        (r"\n\nQuestion:", ("\n\nQuestion:",)),
        (r'["\n", "###"]', ("\n", "###")),
        (r"[\n, \boxed, \\neq]", ("\n", r"\boxed", r"\neq")),
        ("###", ("###",)),
        ("null", ()),
    ],
)
def test_stop_strings_on_a_command_line(typed, expected):
    assert parse_options(["-c", "tiny.yaml", "--model.rollout.stop", typed]).model.rollout.stop_strings == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 0.9}, "set model.rollout.val_top_p"),
        ({"top_k": 20}, "set model.rollout.val_top_k"),
        ({"min_p": 0.1}, "set model.rollout.val_min_p"),
        ({"val_top_p": 0}, "val_top_p is 0"),
        ({"val_top_k": -2}, "val_top_k is -2"),
        ({"val_min_p": float("nan")}, "val_min_p is nan"),
        ({"val_top_k": 5, "val_temperature": 0}, "top_k would have no effect"),
        ({"stop": ""}, "at least one character"),
        ({"stop": "[Q:, A:]"}, "Quote each"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(OmniError, match=message):
        RolloutSettings(**options)
