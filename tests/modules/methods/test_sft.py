"""Supervised fine-tuning: which tokens are taught, with which gradient, and through the command."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from omni.app.commands import run
from omni.datamodules.datamodule import Steps
from omni.modules import OmniError, OptimizerSettings, PolicySettings
from omni.modules.encoding.conversations import conversation_samples
from omni.modules.encoding.encoder import Encoder
from omni.modules.methods.sft import SFT
from omni.modules.types.prompts import Message
from omni.modules.types.rollouts import Step
from tests import processes
from tests.helpers import (
    assert_same_gradients,
    gradients_of,
    load_policy,
    picture,
    prompt,
    question,
    quiet_trainer,
    read_jsonl,
    write_jsonl,
)

# The user says the very words that the assistant does.
CHAT = (
    Message("system", ("Be brief.",)),
    Message("user", (picture(1), "red")),
    Message("assistant", ("red",)),
    Message("user", ("And", picture(2, (128, 64)))),
)


def taught(policy, row, context=2048):
    samples = conversation_samples(Encoder(policy, context, 1), row)
    return samples and [policy.family.tokenizer.decode(sample.targets) for sample in samples]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("omni", "red<|im_end|>a blue one<|im_end|>"),
        pytest.param("smolvlm", " red<end_of_utterance> a blue one<end_of_utterance>", marks=pytest.mark.slow),
    ],
)
def test_the_assistants_turns_are_taught_with_their_stop_tokens_and_nothing_else(checkpoint, kind, expected):
    settings = {"processor_kwargs": {"do_image_splitting": False}} if kind == "smolvlm" else {}
    row = replace(prompt(CHAT), response="a blue one")
    assert taught(load_policy(checkpoint(kind), **settings), row) == [expected]


def test_a_template_that_drops_earlier_reasoning_gives_a_sample_per_turn(checkpoint):
    policy = load_policy(checkpoint("omni"))
    policy.family.tokenizer.chat_template = policy.family.tokenizer.chat_template.replace(
        "{{ message.content }}", "{{ message.content if loop.last else message.content.split('</think>')[-1] }}"
    )
    messages = (*question(), Message("assistant", ("<think>a</think>b",)), *question())
    assert taught(policy, prompt(messages, answer="<think>c</think>d")) == [
        "a</think>b<|im_end|>",  # the generation prompt opens the tag
        "c</think>d<|im_end|>",
    ]


def test_a_conversation_is_never_cut_and_must_teach_the_model_to_stop(checkpoint):
    policy = load_policy(checkpoint("omni"))
    assert taught(policy, prompt(question(), answer="x" * 50), context=60) is None
    policy.family.tokenizer.chat_template = policy.family.tokenizer.chat_template.replace("<|im_end|>", "")
    with pytest.raises(OmniError, match="never learn to stop"):
        taught(policy, prompt(question()))


@pytest.mark.parametrize("fields", [{"answer": ""}, {"answer": " \n"}, {"response": ""}])
def test_a_row_without_a_reply_does_not_teach_an_empty_one(checkpoint, fields):
    with pytest.raises(OmniError, match="nothing to teach"):
        taught(load_policy(checkpoint("omni")), replace(prompt(question()), **fields))


def test_nor_does_an_earlier_turn_that_is_empty(checkpoint):
    messages = (*question(), Message("assistant", ()), *question())
    with pytest.raises(OmniError, match="an earlier assistant turn is empty"):
        taught(load_policy(checkpoint("omni")), prompt(messages))


class Given(list):
    position = 0

    def take(self, count):
        return self[:count]


@pytest.mark.parametrize("budget", [1, 4096])
def test_the_gradient_is_that_of_transformers_own_loss(checkpoint, monkeypatch, budget):
    rows = Given([prompt(CHAT, answer="blue"), prompt(question(1), answer="a much longer answer")])
    settings = PolicySettings(micro_batch_tokens=budget)
    module, seen = SFT(checkpoint("omni"), policy=settings, optimizer=OptimizerSettings(max_grad_norm=None)), {}
    monkeypatch.setattr(SFT, "on_before_optimizer_step", lambda self, _: seen.update(gradients_of(self.policy)))
    quiet_trainer(max_steps=1).fit(module, Steps(1, lambda _: Step(rows, 2)))

    policy = load_policy(checkpoint("omni"))
    losses = []
    for row in rows:
        (sample,) = conversation_samples(Encoder(policy, 2048, 1), row)
        embeddings = policy.decoder.get_input_embeddings()(sample.tail.ids)
        embeddings[sample.tail.is_media] = torch.cat([media.features for media in sample.tail.media])
        logits = policy.model.language_model(inputs_embeds=embeddings[None], use_cache=False).logits[0]
        logits = logits.index_fill(-1, torch.tensor(policy.banned_ids), -torch.inf)
        losses.append(
            torch.nn.functional.cross_entropy(logits[:-1][sample.is_target[1:]], sample.targets, reduction="none")
        )
    loss = torch.cat(losses).mean()
    loss.backward()
    assert module.latest_metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(seen, gradients_of(policy))


def losses(folder):
    return [record.get("train/loss") or record["val/loss"] for record in read_jsonl(f"{folder}/metrics.jsonl")]


@pytest.mark.slow
def test_it_learns_from_images_alike_on_two_ranks_and_its_export_starts_grpo(capsys):
    options = "fit --config tiny.yaml --method sft --data.prompts_per_step 5 --data.max_val_prompts 5"
    options += " --model.optimizer.eps 1e-3 --model.optimizer.learning_rate 3e-3 --trainer.default_root_dir"
    assert run(f"{options} run --trainer.max_steps 4".split()) == 0
    assert "Held-out loss" in capsys.readouterr().out
    assert losses("run")[-1] < 0.7 * losses("run")[0]
    split = "--model.sharding.context_parallel_size 2 --model.policy.micro_batch_tokens 64"
    for steps, strategy in ((2, "fsdp"), (4, f"deepspeed_stage_2 {split}")):
        more = f"two --trainer.max_steps {steps} --trainer.devices 2 --trainer.strategy {strategy}"
        assert processes.omni(f"{options} {more}", ranks=2) == 0
    two = losses("two")
    assert two[:3] + two[4:] == pytest.approx(losses("run"), rel=1e-4)  # without the validation at its first end

    assert run(["eval", "two", "--trainer.devices", "1", "--trainer.strategy", "auto"]) == 0  # without its team
    assert run(["export", "two", "out"]) == 0
    grpo = "fit --config tiny.yaml --model.name_or_path out --trainer.max_steps 1 --data.val_fraction 0"
    assert run(grpo.split()) == 0


def test_the_tulu_recipe_runs_under_tiny(capsys):
    roles = ("system", "user", "assistant", "user", "assistant")
    talks = [[{"role": role, "content": f"{role} {n}"} for role in roles] for n in range(40)]
    rows = write_jsonl(Path("rows.jsonl"), [{"id": n, "messages": talks[n], "source": "made up"} for n in range(40)])
    options = f"fit --config tulu3.yaml --config tiny.yaml --data.train {rows} --trainer.max_steps 2"
    assert run([*options.split(), "--trainer.default_root_dir", "run"]) == 0
    assert [record["step"] for record in read_jsonl("run/metrics.jsonl")] == [0, 1, 2, 2]
    assert run([*options.split(), "--model.loss.kl_coefficient", "0.1"]) == 1
    assert "no effect with method sft" in capsys.readouterr().err
