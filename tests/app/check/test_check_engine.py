"""`omni check --engine` compares decode, prefill and trainer, and names the side at fault."""

import re

import pytest

from omni.app.check import command, engine
from omni.modules import OmniError
from omni.modules.policy.policy import Policy
from tests.datamodules.samples import write
from tests.helpers import picture, write_jsonl

OPTIONS = "--config tiny.yaml --data.train rows.jsonl --data.val_fraction 0 --model.rollout.max_new_tokens 4 --engine"
VLLM = ["--model.engine=vllm", "--model.vllm.engine_kwargs={kv_cache_memory_bytes: 134217728, max_num_seqs: 16}"]


@pytest.fixture(autouse=True)
def _rows(monkeypatch):
    monkeypatch.setattr(engine, "_PROMPTS", 3)
    rows = [{"question": "?" * n, "answer": n, "image": write(f"{n}.bmp", picture(n)._data).name} for n in (1, 2, 3)]
    write_jsonl("rows.jsonl", rows)


def verdicts(out):
    return re.findall(r"^  \w+ / \w+ +(agree|DIFFER)", out, re.M)


@pytest.mark.parametrize(
    "options", [[], pytest.param(VLLM, marks=[pytest.mark.vllm, pytest.mark.slow])], ids=["torch", "vllm"]
)
def test_a_healthy_engine_agrees_three_ways(capsys, options):
    command.main([*OPTIONS.split(), *options])
    assert verdicts(capsys.readouterr().out) == ["agree"] * 3


@pytest.mark.slow
@pytest.mark.vllm
def test_a_decode_that_loses_its_mamba_state_is_named(capsys, monkeypatch):
    start = engine.GRPO.start_engine

    def forget(mixer, _):
        for state in mixer.kv_cache:
            state.zero_()  # a prefill starts from zeros anyway

    def faulty(module):
        started = start(module)
        (parts,) = started.llm.apply_model(lambda model: list(model.modules()))
        for mixer in (part for part in parts if type(part).__name__ == "MambaMixer2"):
            mixer.register_forward_pre_hook(forget)
        return started

    monkeypatch.setattr(engine.GRPO, "start_engine", faulty)
    with pytest.raises(OmniError, match="1 error"):
        command.main([*OPTIONS.split(), *VLLM])
    out = capsys.readouterr().out
    assert verdicts(out) == ["DIFFER", "agree", "DIFFER"]
    assert "the engine's decode is at fault" in out


def test_a_trainer_that_scores_another_distribution_is_named(capsys, monkeypatch):
    forward = Policy.forward
    monkeypatch.setattr(Policy, "forward", lambda policy, batch, temperature=1.0: forward(policy, batch, 2.0))
    with pytest.raises(OmniError, match="1 error"):
        command.main(OPTIONS.split())
    out = capsys.readouterr().out
    assert verdicts(out) == ["DIFFER", "DIFFER", "agree"]
    assert "the trainer's side is at fault" in out


def test_a_few_stray_rollouts_count_and_a_stray_token_does_not():
    healthy, one_token, stray = [0.02] * 8, [0.02] * 7 + [1.5], [0.02] * 4 + [6.0] * 4
    assert engine.Comparison([healthy] * 12 + [one_token] * 4, 0.1).agrees
    assert not engine.Comparison([healthy] * 13 + [stray] * 3, 0.1).agrees
