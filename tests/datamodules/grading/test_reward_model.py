"""Tiny random classifiers, compared with their own unbatched forward pass."""

import threading

import pytest
import torch
import transformers

from omni.datamodules import RewardSettings
from omni.datamodules.grading.environment import WeightedRewards
from omni.modules import OmniError
from omni.modules.rollout.grading import score_groups
from omni.modules.types.prompts import Prompt
from tests import models
from tests.helpers import question

RESPONSES = ["A long and winding answer.", "No", "", "Perhaps so"]


def decoder(folder, pad=None):
    words = models.tokenizer("<pad>")
    config = transformers.LlamaConfig(**models.TEXT | {"pad_token_id": pad}, vocab_size=len(words), num_labels=1)
    words.chat_template = words.chat_template.replace("assistant:", "")
    return str(models.save(folder, transformers.LlamaForSequenceClassification, config, words))


def encoder(folder):
    words = models.tokenizer()
    words.chat_template = None
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(
        **sizes, vocab_size=len(words), max_position_embeddings=48, id2label={0: "rude", 1: "kind"}
    )
    return str(models.save(folder, transformers.BertForSequenceClassification, config, words))


def environment(path, *others, **options):
    return WeightedRewards([RewardSettings("reward_model", options={"name_or_path": path, **options}), *others])


def score(rewards, responses=RESPONSES):
    return rewards.score(Prompt("row", "test", question(text="Well?"), "No", rewards), responses)


@torch.no_grad()
def alone(path, *texts, keep=0):
    inputs = transformers.AutoTokenizer.from_pretrained(path)(*texts, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path)
    return model(**{key: value[:, -keep:] for key, value in inputs.items()}).logits[0]


@pytest.mark.parametrize("pad", [None, 257])
def test_the_reward_is_the_models_output_on_the_conversation(tmp_path, pad):
    path = decoder(tmp_path, pad)
    expected = [float(alone(path, f"user: Well?<end>assistant: {response}<end>")) for response in RESPONSES]
    assert len({round(value, 3) for value in expected}) == len(RESPONSES)
    scores = score(environment(path, batch_size=3))
    assert [result.reward for result in scores] == pytest.approx(expected, abs=1e-5)
    assert {result.correct for result in scores} == {None}
    mixed = score(environment(path, RewardSettings("final_answer", 3)))[1]
    assert (mixed.reward, mixed.correct) == (pytest.approx(expected[1] / 4 + 0.75, abs=1e-5), True)


def test_a_model_without_a_template_reads_a_pair_and_gives_a_labels_probability(tmp_path):
    path = encoder(tmp_path)
    expected = [float(alone(path, ["Well?"], [response]).softmax(0)[1]) for response in RESPONSES]
    assert [result.reward for result in score(environment(path, label="kind"))] == pytest.approx(expected, abs=1e-5)
    too_long, short = score(environment(path, label=1), ["x" * 50, "No"])
    assert "got 55 tokens but takes 48" in too_long.error
    assert short.reward == pytest.approx(expected[1], abs=1e-5)


def test_max_length_cuts_the_start(tmp_path):
    path = decoder(tmp_path)
    expected = float(alone(path, "user: Well?<end>assistant: No<end>", keep=8))
    assert score(environment(path, max_length=8), ["No"])[0].reward == pytest.approx(expected, abs=1e-5)


def test_the_model_loads_late_and_once_and_runs_in_batches(tmp_path, monkeypatch):
    path = decoder(tmp_path)
    events = []
    threads = set()
    load = transformers.AutoModelForSequenceClassification.from_pretrained

    def watched(*arguments, **options):
        model, report = load(*arguments, **options)
        events.append("load")
        model.register_forward_hook(lambda _, __, output: events.append(len(output.logits)))
        model.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
        return model, report

    monkeypatch.setattr(transformers.AutoModelForSequenceClassification, "from_pretrained", watched)
    training, validation = environment(path, batch_size=3), environment(path)
    assert events == []
    random_state = torch.get_rng_state()
    prompts = [Prompt("row", "test", question(text="Well?"), "No", rewards) for rewards in (training, validation)]
    score_groups(prompts, [RESPONSES] * 2)
    assert events == ["load", 3, 1, 4]
    assert threads == {threading.main_thread()}
    assert torch.equal(torch.get_rng_state(), random_state)


def test_what_is_no_trained_classifier_is_refused(tmp_path, checkpoint):
    with pytest.raises(OmniError, match=r"cannot load .*absent"):
        environment(str(tmp_path / "absent"))
    with pytest.raises(OmniError, match="is a LlamaForCausalLM"):
        environment(checkpoint("llama"))
    path = encoder(tmp_path)
    with pytest.raises(OmniError, match="`label`, as one of: rude, kind"):
        environment(path)
    with pytest.raises(OmniError, match="`batch_size`"):
        environment(path, batch_size=0)
    transformers.AutoModel.from_pretrained(path).save_pretrained(path)
    with pytest.raises(OmniError, match=r"classifier.weight.*would stay random"):
        score(environment(path, label="kind"))
