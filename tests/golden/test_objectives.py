from dataclasses import replace

import pytest
import torch

from omni.modules import AdvantageSettings, LossSettings
from omni.modules.algorithm.metrics import Means
from omni.modules.algorithm.objective import Objective
from tests.golden import cases, close, wanted
from tests.helpers import blank_sample

pytestmark = pytest.mark.golden


def rows(case, name, lengths):
    found = case.get(f"{name}_logprobs") or [[0.0] * length for length in lengths]
    return [torch.tensor(row[:length], dtype=torch.float64) for row, length in zip(found, lengths, strict=True)]


def samples_of(case, token_mask, sample_mask):
    assert all(row == sorted(row, reverse=True) for row in token_mask)  # only padding is masked
    lengths = [max(sum(row), 1) for row in token_mask]
    logprobs = zip(*(rows(case, name, lengths) for name in ("generation", "old", "reference")), strict=True)
    return [
        blank_sample(
            len(old), generation_logprobs=engine, masked=not kept, old_logprobs=old, reference_logprobs=reference
        )
        for (engine, old, reference), kept in zip(logprobs, sample_mask, strict=True)
    ]


def padded(values, width):
    return [*values, *[0.0] * (width - len(values))]


@cases("advantages")
def test_advantages(case):
    options = dict(case["settings"])
    coefficient = options.pop("kl_in_reward_coefficient", 0)
    loss = LossSettings(kl_coefficient=coefficient, kl_estimator=options.pop("kl_estimator", "k3"))
    bounds = {"lower_bound": options.pop("clip_low"), "upper_bound": options.pop("clip_high")}
    objective = Objective(AdvantageSettings(**options, **bounds, kl_in_reward=bool(coefficient)), loss, 1)
    samples = samples_of(case, case["mask"], map(any, case["mask"]))
    groups = {}  # the rows of each, which need not be neighbours
    for row, group in enumerate(case["group_ids"]):
        groups.setdefault(group, []).append(row)
    order = [row for group in groups.values() for row in group]
    rewards = [[case["rewards"][row] for row in group] for group in groups.values()]

    found = objective.with_advantages([samples[row] for row in order], rewards)

    samples = [found[order.index(row)] for row in range(len(samples))]
    for sample, expected in zip(samples, wanted(case)["token_advantages"], strict=True):
        tokens = (
            [sample.advantage] * sample.target_count if sample.token_advantages is None else sample.token_advantages
        )
        assert padded([] if sample.masked else list(map(float, tokens)), len(expected)) == close(expected)
    if options["estimator"] == "grpo":
        assert [sample.advantage for sample in samples] == close(wanted(case)["sequence_advantages"])


@cases("losses")
def test_loss(case):
    objective, expected = Objective(AdvantageSettings(), LossSettings(**case["settings"]), 1), wanted(case)
    samples = samples_of(case, case["token_mask"], case["sample_mask"])
    samples = [replace(sample, advantage=value) for sample, value in zip(samples, case["advantages"], strict=True)]
    logprobs = torch.tensor(case["current_logprobs"], dtype=torch.float64, requires_grad=True)

    samples = objective.mask_disagreeing(samples)
    assert [int(not sample.masked) for sample in samples] == expected["sample_mask"]
    trained = objective.contributing(samples)
    current = {sample: logprobs[samples.index(sample), : sample.target_count] for sample in trained}
    loss = sum((objective.loss({sample: current[sample]}, samples) for sample in trained), 0 * logprobs.sum())
    loss.backward()
    assert loss.item() == close(expected["loss"])
    assert logprobs.grad.tolist() == [close(row) for row in expected["gradient"]]

    means = Means()
    trained_on = {sample: values.detach() for sample, values in current.items()}
    objective.add_loss_metrics(means, trained_on)
    objective.add_agreement_metrics(means, objective.with_first_update(trained, trained_on))
    metrics = means.compute()
    # Where the reference writes 0 for want of anything to measure, a run leaves the metric out.
    unmeasured = set(expected["metrics"]) if not trained else set() if objective.has_kl_term else {"kl"}
    assert not unmeasured & set(metrics)
    metrics.pop("clip_fraction", None)  # the reference has none
    assert metrics | dict.fromkeys(unmeasured, 0) == close(expected["metrics"])
