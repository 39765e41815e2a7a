"""A step on rollouts of all of a model's media: on two ranks against one, and its export in plain transformers."""

import os
from functools import cache
from unittest.mock import patch

import pytest
import torch

from omni.modules import FSDP2Strategy, OptimizerSettings, PolicySettings, ShardingSettings
from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.families.layers import expert_count
from omni.modules.training.splitting import Splitting
from tests import processes
from tests.conformance import cells, reference
from tests.conformance.prompts import turn
from tests.conformance.reference import CLEARLY, TOLERANCE, distance, logprobs
from tests.helpers import assert_same_gradients, fit_given_rollouts
from tests.tiny import MODELS

ROLLOUTS = [(2, 1.0), (11, 0.0), (6, 0.3)]


def fitted(kind, path, media, **options):
    settings = PolicySettings(activation_checkpointing=True, **MODELS[kind].settings)
    optimizer = OptimizerSettings(learning_rate=1e-3, max_grad_norm=None)
    specs = [(turn(medium), ROLLOUTS) for medium in media]
    return fit_given_rollouts(path, specs, policy=settings, optimizer=optimizer, **options)


def fit_on_ranks(models, folder):
    for (kind, team_size), (path, has_experts) in models.items():
        trainer = {"devices": 2, "strategy": FSDP2Strategy()}
        sharding = ShardingSettings(expert_parallel_size=2 if has_experts else 1, context_parallel_size=team_size)
        with patch.object(Splitting, "_is_long", return_value=True):  # so that whole groups lie in a split row
            module = fitted(kind, path, MODELS[kind].media, trainer=trainer, sharding=sharding)
        share = module.rollouts_seen("policy", with_gradient=True)
        torch.save((module.gradients[0], share), folder / f"{kind}-{team_size}-{os.environ['LOCAL_RANK']}.pt")


@pytest.fixture(scope="module")
def one_process(checkpoint):
    return cache(lambda kind: fitted(kind, checkpoint(kind), MODELS[kind].media))


@pytest.fixture(scope="module")
def two_ranks(request, checkpoint, one_process, tmp_path_factory):
    """A model's gradient and count of rollouts on each rank. The models that are to be tested share one start."""
    folder = tmp_path_factory.mktemp("ranks")
    tests = [item for item in request.session.items if "two_ranks" in item.fixturenames and item.path == request.path]
    waiting = [(item.callspec.params["kind"], item.callspec.params["team_size"]) for item in tests]

    def results(kind, team_size):
        files = [folder / f"{kind}-{team_size}-{rank}.pt" for rank in range(2)]
        if not all(file.exists() for file in files):  # an earlier model may have ended the ranks
            runs = waiting[waiting.index((kind, team_size)) :]
            models = {run: (checkpoint(run[0]), expert_count(one_process(run[0]).policy.decoder) > 0) for run in runs}
            processes.finish(processes.start(fit_on_ranks, models, folder, ranks=2))
        assert all(file.exists() for file in files), "the ranks failed"
        return [torch.load(file) for file in files]

    return results


@pytest.mark.parametrize("team_size", [1])
@pytest.mark.parametrize("kind", cells.models_for("two ranks"))
def test_two_ranks_give_the_gradient_of_one(checkpoint, one_process, two_ranks, kind, team_size):
    """Under FSDP, with the experts spread if there are any."""
    module = one_process(kind)
    assert (expert_count(module.policy.decoder) > 0) == ("train/expert_load_max" in module.latest_metrics)
    for gradient, share in two_ranks(kind, team_size):
        assert 0 < share < len(ROLLOUTS) * len(MODELS[kind].media)
        assert_same_gradients(gradient, module.gradients[0])

    *others, (messages, _) = module.specs
    lacks_a_rollout = [*others, (messages, ROLLOUTS[:-1])]
    control = fit_given_rollouts(checkpoint(kind), lacks_a_rollout, policy=module.policy.settings)
    with pytest.raises(AssertionError):
        assert_same_gradients(gradient, control.gradients[0], CLEARLY)


@pytest.mark.parametrize("team_size", [2])
@pytest.mark.parametrize("kind", cells.models_for("split"))
def test_rows_that_two_ranks_split_give_the_gradient_of_whole_ones(one_process, two_ranks, kind, team_size):
    for gradient, share in two_ranks(kind, team_size):
        assert share == len(ROLLOUTS) * len(MODELS[kind].media)
        assert_same_gradients(gradient, one_process(kind).gradients[0])


@pytest.mark.parametrize("kind", cells.models_for("export"))
def test_plain_transformers_computes_the_trained_logprobs_from_the_export(checkpoint, one_process, kind):
    module = one_process(kind)
    policy = module.policy
    module.save_pretrained("out")
    exported = reference.own_model(kind, "out")
    untrained = reference.own_model(kind, checkpoint(kind))
    for medium in cells.media_of(kind, "export"):
        inputs = reference.own_inputs(kind, "out", turn(medium))
        with outer_weights_gathered(policy):
            trained = logprobs(policy, reference.encoded_like(policy, turn(medium), inputs))
        assert distance(reference.own_logprobs(exported, inputs, policy.banned_ids), trained) <= TOLERANCE, medium
        assert distance(reference.own_logprobs(untrained, inputs, policy.banned_ids), trained) > CLEARLY, medium
