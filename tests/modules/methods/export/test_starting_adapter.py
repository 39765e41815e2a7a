"""A peft folder as `model.name_or_path`."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch

from omni.app.commands import run
from omni.app.memory.command import make_plan
from omni.app.options.parser import parse_options
from omni.modules import SFT, LoRASettings, LossSettings, OmniError, PolicySettings
from omni.modules.families.loading import load_family
from tests import processes
from tests.app.run.accidents import OPTIONS, assert_same_state, fit, state, write_inputs
from tests.datamodules.conftest import hub  # noqa: F401 (a fixture)
from tests.helpers import fit_given_rollouts, question, read_jsonl
from tests.modules.methods.export.saving import (
    assert_same_logprobs,
    card,
    fitted,
    plain_model,
    rows,
    scored,
    stock_trainer,
)


def by_peft(base, folder="adapter", kind="llama", **config):
    """An adapter with random values, as peft itself saves one."""
    torch.manual_seed(0)
    config = {"r": 2, "lora_alpha": 1, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | config
    model = peft.get_peft_model(plain_model(base, kind), peft.LoraConfig(**config)).eval()
    model.save_pretrained(folder)
    return model


def edit(folder="adapter", **fields):
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def loaded(name, **settings):
    module = SFT(name, **settings)
    stock_trainer().validate(module, datamodule=rows(), verbose=False)
    return module


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "task_type": "CAUSAL_LM"}),
        ("llama", {"layers_to_transform": [1], "lora_dropout": 0.5}),
        ("omni-native", {"target_modules": ["in_proj"], "target_parameters": ["1.mixer.experts.down_proj"]}),
    ],
)
def test_the_policy_is_pefts_model_and_so_is_its_export(checkpoint, kind, config):
    model = by_peft(checkpoint(kind), kind=kind, **config)
    module = loaded("adapter", lora=LoRASettings(rank=16))
    assert_same_logprobs(model, module.policy)
    module.save_pretrained("out", adapter=True)
    assert_same_logprobs(peft.PeftModel.from_pretrained(plain_model(checkpoint(kind), kind), "out"), module.policy)


def test_an_adapter_may_have_older_names_and_an_older_file(checkpoint):
    model = by_peft(checkpoint("llava"), kind="llava", target_modules=".*language_model.*q_proj")
    weights = safetensors.torch.load_file("adapter/adapter_model.safetensors")
    older = {key.replace("model.language_model.", "language_model.model."): value for key, value in weights.items()}
    assert older.keys() != weights.keys()
    Path("adapter/adapter_model.safetensors").unlink()
    torch.save(older, "adapter/adapter_model.bin")
    assert_same_logprobs(model, loaded("adapter").policy)


@pytest.mark.parametrize(
    ("kind", "config", "complaint"),
    [
        ("llama", {"use_dora": True}, "use_dora: True"),
        ("llama", {"rank_pattern": {"q_proj": 4}}, "rank_pattern"),
        ("llama", {"alpha_pattern": {"q_proj": 4}}, "alpha_pattern"),
        ("llama", {"modules_to_save": ["norm"]}, "modules_to_save"),
        ("llama", {"bias": "all"}, "bias: all"),
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights: pissa"),
        ("llama", {"target_modules": ["embed_tokens"]}, "no LoRA of a linear layer.*embed_tokens"),
        ("llava", {"target_modules": ["q_proj"]}, "does not adapt.*vision_tower"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_what_omni_would_compute_differently_is_refused_by_name(checkpoint, kind, config, complaint):
    by_peft(checkpoint(kind), kind=kind, **config)
    with pytest.raises(OmniError, match=complaint):
        load_family("adapter", PolicySettings())


def test_a_faulty_folder_is_explained(checkpoint):
    by_peft(checkpoint("llama"), "good")
    tokens = json.dumps({"added_tokens": [{"id": 300, "content": "<new>"}]})
    for complaint, spoil in {
        "of type IA3": lambda: edit(peft_type="IA3"),
        "a_later_feature": lambda: edit(a_later_feature=True),
        "None as base_model_name_or_path": lambda: edit(base_model_name_or_path=None),
        "If that model has moved": lambda: edit(base_model_name_or_path=str(Path("gone").absolute())),
        "does not fit": lambda: edit(r=3),
        "Cannot read the weights": lambda: Path("adapter/adapter_model.safetensors").write_text("cut off"),
        "Cannot read adapter": lambda: Path("adapter/adapter_config.json").write_text("{"),
        "<new>": lambda: Path("adapter/tokenizer.json").write_text(tokens),
        "and a whole model": lambda: shutil.copytree(checkpoint("llama"), "adapter", dirs_exist_ok=True),
    }.items():
        shutil.rmtree("adapter", ignore_errors=True)
        shutil.copytree("good", "adapter")
        spoil()
        with pytest.raises(OmniError, match=complaint):
            load_family("adapter", PolicySettings())


@pytest.mark.parametrize("kind", ["llama", "omni-native"])
def test_the_reference_is_the_starting_adapter(checkpoint, kind):
    start = fitted(checkpoint(kind), steps=1, lora=LoRASettings(rank=2), data={"val": None, "val_fraction": 0})
    start.save_pretrained("adapter", adapter=True)
    groups = [(question(), [(9, 1.0), (7, 0.0)])]
    module = fit_given_rollouts("adapter", groups, loss=LossSettings(kl_coefficient=0.1))
    assert module.latest_metrics["train/kl"] == pytest.approx(0, abs=1e-9)
    with module.policy.adapters.as_at_the_start():
        torch.testing.assert_close(scored(module.policy), scored(start.policy), atol=1e-6, rtol=0)
    assert not torch.allclose(scored(module.policy)[1], scored(start.policy)[1], atol=1e-3)


def test_a_run_from_an_adapter_resumes_evaluates_and_exports(checkpoint, capsys):
    write_inputs(checkpoint("llama"))
    by_peft("model", lora_dropout=0.1)
    options = "--model.name_or_path adapter --model.loss.kl_coefficient 0.1 --model.rollout.val_temperature 0"
    options += " --model.lora.rank 16 --trainer.max_steps"
    assert [fit(f"{options} 2", "whole"), fit(f"{options} 1")] == [0, 0]
    said = capsys.readouterr().err
    assert "Not used of model.lora: rank 16, alpha 32" in said
    assert "set model.lora.dropout 0.1" in said

    Path("model").rename("moved")
    assert fit(f"{options} 2") == 1
    assert "write its place as base_model_name_or_path into adapter/adapter_config.json" in capsys.readouterr().err
    edit(base_model_name_or_path="moved")
    assert fit(f"{options} 2") == 0
    assert_same_state(state("run", 2), state("whole", 2))

    def responses(command):
        assert run(f"eval {command} --out results".split()) == 0
        found = [row["rollouts"][0]["text"] for row in read_jsonl("results/predictions.jsonl")]
        shutil.rmtree("results")
        return found

    of_adapter = responses("adapter --config run/config.yaml")
    assert of_adapter == responses("run --step 0") != responses("moved --config run/config.yaml")

    trained = SFT.load_from_checkpoint("run/checkpoints/step-000002.ckpt")
    assert run(["export", "run/checkpoints/step-000002.ckpt", "merged"]) == 0
    assert_same_logprobs(plain_model("merged"), trained.policy)
    assert "**Began from:** `adapter`" in card("merged")[1]
    edit(lora_alpha=2)
    assert fit(f"{options} 3") == 1
    assert "does not hold the same adapter" in capsys.readouterr().err
    shutil.rmtree("adapter")
    assert run(["export", "run", "out", "--adapter", "--model.name_or_path", "moved"]) == 0
    assert_same_logprobs(plain_model("out"), trained.policy)


def test_an_adapter_of_the_hub_is_prepared_planned_and_kept_at_its_commit(checkpoint, hub, monkeypatch, capsys):  # noqa: F811
    write_inputs(checkpoint("llama"))
    shutil.copytree("model", "hub/some/model")
    by_peft("model", "hub/some/adapter", target_modules=["q_proj"])
    edit("hub/some/adapter", base_model_name_or_path="some/model")
    Path("hub/some/rows").mkdir()
    shutil.copy("rows.csv", "hub/some/rows/train.csv")
    given = "--model.name_or_path some/adapter --data.train some/rows --data.val null --data.val_fraction 0"
    options = f"{OPTIONS} {given}".split()
    assert run(["prepare", *options]) == 0
    assert {"adapter_model.safetensors", "model.safetensors"} <= set(hub)
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert run(["check", *options, "--method", "sft"]) == 0
        same = f"{OPTIONS} --model.lora.rank 2 --model.lora.targets [q_proj]".split()
        assert make_plan(parse_options(options), 80e9).peak == make_plan(parse_options(same), 80e9).peak
        assert fit(f"{given} --trainer.max_steps 1") == 0
    assert run(["export", "run", "out", "--adapter"]) == 0
    header, _ = card("out")
    assert (header["base_model"], header["datasets"]) == ("some/model", ["some/rows"])

    edit("hub/some/adapter", lora_alpha=5)
    hub.commit = "f" * 40
    assert fit(f"{given} --trainer.max_steps 2") == 0
    assert "some/adapter has changed on the hub" in capsys.readouterr().err
    assert run(["average", "run", "mean", "--steps", "1,2", "--adapter"]) == 1
    assert "cannot be averaged" in capsys.readouterr().err


def train_and_serve():
    """In a process of its own, and in one for both, since vLLM is slow to import."""
    options = "--model.name_or_path adapter --model.engine vllm --trainer.max_steps 1 --trainer.limit_val_batches 0"
    assert fit(options) == 0
    assert read_jsonl("run/metrics.jsonl")[0]["train/token_mult_prob_error"] < 1.001
    assert run(["export", "run", "out", "--adapter"]) == 0
    ids, expected = scored(SFT.load_from_checkpoint("run/checkpoints/step-000001.ckpt").policy)

    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    small = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 64 << 20}
    llm = LLM("model", dtype="float16", enforce_eager=True, enable_lora=True, **small)  # it has no LoRA in float32

    def error(request):
        sampling = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (output,) = llm.generate({"prompt_token_ids": ids.tolist()}, sampling, lora_request=request)
        served = [
            step[token].logprob for token, step in zip(ids[-12:].tolist(), output.prompt_logprobs[-12:], strict=True)
        ]
        return (torch.tensor(served) - expected).abs().max()

    assert error(LoRARequest("adapter", 1, str(Path("out").absolute()))) < 0.05
    assert error(None) > 0.3


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_follows_a_run_from_an_adapter_and_serves_its_export_as_a_lora(checkpoint):
    write_inputs(checkpoint("llama"))
    by_peft("model", target_modules="all-linear")
    assert processes.finish(processes.start(train_and_serve)) == 0


@pytest.mark.parametrize(
    ("lora", "remark"),
    [
        (LoRASettings(rank=2), "which vLLM refuses"),
        (LoRASettings(rank=20, targets=["q_proj"]), "--max-lora-rank 32"),
        (LoRASettings(rank=2, targets=["q_proj"]), None),
    ],
)
def test_an_export_says_where_vllm_will_not_serve_it(checkpoint, caplog, lora, remark):
    module = loaded(checkpoint("qwen3-moe"), lora=lora)
    caplog.clear()
    module.save_pretrained("out", adapter=True)
    for text in (caplog.text, card("out")[1]):
        assert remark in text if remark else "vLLM" not in text
