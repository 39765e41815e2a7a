import pytest
import torch

from omni.modules import AdvantageSettings, LossSettings
from omni.modules.advantages import group_advantages
from omni.modules.losses import LogProbs, Totals, k3, policy_loss, probability_error
from tests.golden import cases, close, wanted

pytestmark = pytest.mark.golden


@cases("advantages")
def test_advantages(case):
    options = dict(case["settings"])
    assert [options.pop(name) for name in ("estimator", "clip_low", "clip_high")] == ["grpo", None, None]
    for group in set(case["group_ids"]):
        members = [index for index, other in enumerate(case["group_ids"]) if other == group]
        advantages = group_advantages([case["rewards"][index] for index in members], AdvantageSettings(**options))
        assert advantages == close([wanted(case)["sequence_advantages"][index] for index in members])


@cases("losses")
def test_loss(case):
    settings = LossSettings(**{k: v for k, v in case["settings"].items() if k in LossSettings.__dataclass_fields__})
    current, old, engine, reference = (
        torch.tensor(case[f"{name}_logprobs"], dtype=torch.float64)
        for name in ("current", "old", "generation", "reference")
    )
    current.requires_grad_()
    tokens, kept = torch.tensor(case["token_mask"]).bool(), torch.tensor(case["sample_mask"]).bool()
    if settings.sequence_error_threshold:
        kept &= (probability_error(old, engine) * tokens).sum(1) / tokens.sum(1) <= settings.sequence_error_threshold
    mask = tokens & kept[:, None]
    totals = Totals(int(mask.sum()), int(kept.sum()))
    advantages = torch.tensor(case["advantages"], dtype=torch.float64)

    loss, statistics = policy_loss(LogProbs(current, old, reference, mask), advantages, totals, settings)
    loss.backward()

    expected = wanted(case)
    assert kept.int().tolist() == expected["sample_mask"]
    assert loss.item() == close(expected["loss"])
    assert current.grad.tolist() == [close(row) for row in expected["gradient"]]
    per_token = {
        "token_mult_prob_error": probability_error(old, engine)[mask],
        "gen_kl_error": k3(old - engine)[mask],
        "ratio_mean": statistics["ratio_mean"],
    }
    for name, values in per_token.items():
        assert float(values.sum() / max(totals.tokens, 1)) == close(expected["metrics"][name]), name
