"""A checkpoint is computed as transformers computes it, or refused at the start, whatever the precision."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

from omni.app.commands import run
from omni.modules import LoRASettings, LossSettings, OmniError, PolicySettings
from omni.modules.engines.engine import Request
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.families.loading import empty_model, load_family, read_family
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.head import LogitTransform
from omni.modules.policy.policy import Policy
from omni.modules.training.startup.paths import check_against_own_forward
from omni.modules.types.samples import Sample
from tests import models
from tests.helpers import ROOT, disagreement, encode, fit_given_rollouts, load_policy, question

DEQUANTIZE, MERGE = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "fine-tuning.md").read_text(), re.DOTALL)
SMALL_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}
PRECISIONS = (torch.float32, torch.bfloat16)


def edit(file, **fields):
    file = Path(file)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


@pytest.mark.parametrize(
    ("file", "fields", "method"),
    [
        ("config.json", {"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq"),
        ("config.json", {"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "mxfp4"}}}, "mxfp4"),
        ("config.json", {"compression_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
        ("quantize_config.json", {"bits": 4}, "quantize_config.json"),
    ],
)
def test_quantized_weights_are_refused_unread(checkpoint, file, fields, method):
    shutil.copytree(checkpoint("llama"), "model", ignore=shutil.ignore_patterns("*.safetensors"))
    edit("model/config.json", quantization_config=None)
    load_family("model", PolicySettings())
    edit(f"model/{file}", **fields)
    with pytest.raises(OmniError, match=rf"model is quantized \({method}\)"):
        load_family("model", PolicySettings())


def test_the_docs_dequantize_a_checkpoint(checkpoint):
    shutil.copytree(checkpoint("llama"), "fp8")
    weights = safetensors.torch.load_file("fp8/model.safetensors")
    expected = {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.tensor([[1 / 64]])
        expected[name] = weights[name].float() / 64
    safetensors.torch.save_file(weights, "fp8/model.safetensors", {"format": "pt"})
    edit("fp8/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    exec(DEQUANTIZE, {})
    loaded = load_policy("whole").model.state_dict()
    torch.testing.assert_close({name: loaded[name] for name in expected}, expected)


def test_an_adapter_beside_its_base_is_refused_and_the_docs_merge_it(checkpoint):
    shutil.copytree(checkpoint("llama"), "base")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), lora)
    adapted.save_pretrained("adapter")
    shutil.copytree("adapter", shutil.copytree("base", "both"), dirs_exist_ok=True)
    with pytest.raises(OmniError, match="both holds a PEFT adapter"):
        load_family("both", PolicySettings())
    exec(MERGE, {})
    ids = torch.arange(20)[None]
    torch.testing.assert_close(load_policy("whole").model(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)


def test_an_export_stops_where_the_turn_ends_and_explains_a_quantized_source(checkpoint, capsys):
    words = models.tokenizer("<|over|>")
    words.chat_template = models.template("").replace("<end>", "<|over|>")
    config = transformers.LlamaConfig(**models.TEXT, vocab_size=len(words), eos_token_id=256)
    models.save("source", transformers.LlamaForCausalLM, config, words)
    Path("rows.csv").write_text("question,answer\na,b\nc,d\n")
    options = "--data.train rows.csv --data.val_fraction 0 --trainer.max_steps 1 --trainer.default_root_dir run"
    assert run(f"fit --config tiny.yaml --method sft --model.name_or_path source {options}".split()) == 0
    assert run(["export", "run", "out"]) == 0
    assert transformers.AutoModelForCausalLM.from_pretrained("out").generation_config.eos_token_id == [256, 257]

    edit("source/config.json", quantization_config={"quant_method": "fp8"})
    assert run(["export", "run", "again"]) == 1
    assert re.search(r"run/config.yaml names.*quantized \(fp8\)", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("label", "complaint"),
    [
        ("gemma3n_text", "embeddings of its own"),
        ("wav2vec2", "neither as a causal"),
        ("gemma4_assistant", "drafts tokens"),
        ("bart", "an encoder"),
    ],
)
def test_what_the_config_shows_to_be_unsupported_is_named_but_still_exports(checkpoint, label, complaint):
    shutil.copytree(checkpoint("llama"), "model", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("model/config.json").write_text(json.dumps({"model_type": label}))
    with pytest.raises(OmniError, match=f"type {label} are not supported: .*{complaint}"):
        load_family("model", PolicySettings(context_length=512))
    assert read_family("model", PolicySettings(context_length=512)).config.model_type == label


def test_a_model_whose_tokens_see_later_ones_is_named(tmp_path):
    folder = str(models.causal("Gemma2", tmp_path, use_bidirectional_attention=True))
    with pytest.raises(OmniError, match="type gemma2 are not supported: each token sees the later ones"):
        load_family(folder, PolicySettings())


def test_a_model_without_a_decoder_is_named(tmp_path):
    with pytest.raises(OmniError, match="type modernbert-decoder are not supported: it is no language model"):
        load_policy(str(models.causal("ModernBertDecoder", tmp_path, pad_token_id=256, bos_token_id=256)))


@pytest.mark.parametrize(
    ("name", "settings", "complaint"),
    [
        ("DeepseekV4", {}, "type deepseek_v4 are not supported: a trial pass fails"),  # it routes by the token ids
        ("JetMoe", {"policy": PolicySettings(activation_checkpointing=True)}, "type jetmoe. Set .*checkpointing"),
    ],
)
def test_a_run_names_the_type_that_fails_at_its_start(tmp_path, name, settings, complaint):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
    sizes |= dict.fromkeys(("q_lora_rank", "o_lora_rank", "index_n_heads", "index_head_dim"), 16) | {"o_groups": 2}
    folder = str(models.causal(name, tmp_path, **sizes if name == "DeepseekV4" else {}))
    with pytest.raises(OmniError, match=complaint):
        fit_given_rollouts(folder, [(question(), [(3, 1.0), (2, 0.0)])], **settings)


def test_a_type_that_cannot_be_built_is_named(checkpoint):
    shutil.copytree(checkpoint("llama"), "model")
    Path("model/config.json").write_text(json.dumps({"model_type": "reformer"}))
    with pytest.raises(OmniError, match=r"type reformer are not supported: building one .* fails .AssertionError"):
        load_policy("model")


def test_a_model_without_linear_layers_is_named_for_adapters(tmp_path):
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=1, vocab_size=257, eos_token_id=256)
    folder = models.save(tmp_path, transformers.GPT2LMHeadModel, config, models.tokenizer())
    with pytest.raises(OmniError, match="type gpt2 have no linear part"):
        load_policy(str(folder), context_length=512).add_adapters(LoRASettings(rank=2))


def test_a_layer_that_views_its_attention_samples_with_shared_keys(tmp_path):
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2}
    policy = load_policy(str(models.causal("Afmoe", tmp_path, **sizes, moe_intermediate_size=16, sliding_window=8)))
    assert policy.shares_prompts
    assert disagreement(policy, TorchEngine(policy), encode(policy, question())).max() < 1e-4


def test_a_type_whose_processor_is_missing_is_named(checkpoint):
    edit(shutil.copytree(checkpoint("llama"), Path("model")) / "config.json", model_type="llava")
    with pytest.raises(OmniError, match="a model of type llava"):
        load_family("model", PolicySettings())


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("Granite", {"logits_scaling": 1.01, "embedding_multiplier": 3.0}, (1 / 1.01, None)),
        ("Cohere2", {"sliding_window": 8}, (0.0625, None)),
        ("Gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 30.0, "head_dim": 32}, (1, 30)),
        ("HyperCLOVAX", {"logits_scaling": 0.5}, (0.5, None)),
        (
            "MiniCPM3",
            {"dim_model_base": 16, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16},
            (0.25, None),
        ),
        ("FalconH1", {"lm_head_multiplier": 0.3, **SMALL_MAMBA}, (0.3, None)),
        ("Mistral", {"sliding_window": 8}, (1, None)),
        ("OPT", {"ffn_dim": 64, "word_embed_proj_dim": 64, "dropout": 0.5}, (1, None)),
    ],
)
@torch.no_grad()
def test_sampling_and_training_give_the_models_own_logprobs(tmp_path, name, fields, expected):
    folder = str(models.causal(name, tmp_path, **fields))
    family = load_family(folder, PolicySettings())
    unloaded = Policy(family, empty_model(family)).logit_transform
    assert (unloaded.scale, unloaded.cap) == pytest.approx(expected)
    for dtype in reversed(PRECISIONS):
        policy = load_policy(folder, dtype)
        policy.freeze(dtype)
        check_against_own_forward(policy)
        assert (policy.logit_transform.scale, policy.logit_transform.cap) == pytest.approx(expected)
        assert policy.compute_dtype == dtype
    policy = load_policy(folder)  # which no start-up comparison has seen
    encoded = encode(policy, question())
    ((rollout,),) = TorchEngine(policy).generate([Request(encoded, 1, 6)], temperature=0.7, seed=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    logits = model(torch.cat([encoded.ids, rollout.ids])[None]).logits[0, len(encoded) - 1 : -1]
    own = (logits / 0.7).log_softmax(-1).gather(1, rollout.ids[:, None])[:, 0]
    torch.testing.assert_close(rollout.logprobs, own)
    torch.testing.assert_close(policy(plain_batch([Sample.of_response(encoded, rollout.ids)]), 0.7), own)


def test_a_run_scales_the_logits_of_its_reference_too(checkpoint):
    rollouts = [(question(), [(3, 1.0), (2, 0.0)])]
    module = fit_given_rollouts(checkpoint("granite"), rollouts, loss=LossSettings(kl_coefficient=0.1))
    assert [policy.logit_transform for policy in module.policies] == [LogitTransform(scale=0.25)] * 2


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda model, ids: model.lm_head(model.model(inputs_embeds=1.02 * model.model.embed_tokens(ids))[0]), "embed"),
        (
            lambda model, ids: model.lm_head(model.model(ids)[0] * torch.linspace(1, 1.05, 64).to(model.dtype)),
            "on their way to the output head",
        ),
        (lambda model, ids: model.lm_head(model.model(ids)[0]).clamp(min=-30), "more than a scale and a cap"),
        (lambda model, ids: model.missing, "a trial pass fails .AttributeError"),
    ],
)
def test_a_slight_difference_is_refused_in_every_precision(checkpoint, dtype, change, complaint):
    policy = load_policy(checkpoint("mistral"), dtype)
    policy.freeze(dtype)
    output = transformers.modeling_outputs.CausalLMOutput
    policy.model.forward = lambda input_ids: output(logits=change(policy.model, input_ids))
    with pytest.raises(OmniError, match=f"type mistral are not supported: .*{complaint}"):
        check_against_own_forward(policy)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_a_model_with_an_image_mask_takes_text_alone(checkpoint, dtype):
    """The general family stands for a model with such a mask that has no family of its own."""
    plain = load_policy(checkpoint("llava"), dtype)
    masked = load_policy(checkpoint("gemma3"), dtype, family="omni.modules.families.vision_language.VisionLanguage")
    for policy in (plain, masked):
        check_against_own_forward(policy)
    assert encode(plain, question(1)) and encode(masked, question())
    with pytest.raises(OmniError, match=r"type gemma3 are supported for text alone.*attention mask"):
        encode(masked, question(1))


def test_what_attention_does_not_implement_turns_sharing_off(checkpoint):
    policy = load_policy(checkpoint("mistral"))
    check_against_own_forward(policy)
    assert policy.sharing_obstacle is None
    attention = policy.decoder.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _, args, named: (args, named | {"top_keys": 3}), with_kwargs=True)
    check_against_own_forward(policy)
    assert "its attention takes `top_keys`" in policy.sharing_obstacle
    assert not policy.shares_prompts


@pytest.mark.parametrize(("name", "cause"), [("StableLm", "do not tell"), ("DiffLlama", "attends several times")])
def test_attention_that_cannot_share_keys_samples_without(tmp_path, name, cause):
    policy = load_policy(str(models.causal(name, tmp_path, num_key_value_heads=2)))
    check_against_own_forward(policy)
    assert cause in policy.sharing_obstacle
    prompt = encode(policy, question())
    ((rollout,),) = TorchEngine(policy).generate([Request(prompt, 1, 4)], temperature=1.0, seed=0)
    torch.testing.assert_close(policy(plain_batch([Sample.of_rollout(prompt, rollout)])), rollout.logprobs)


@pytest.mark.parametrize(("name", "label"), [("Mamba", "mamba"), ("RecurrentGemma", "recurrent_gemma")])
def test_the_torch_engine_refuses_a_model_that_would_forget_its_prompt(tmp_path, name, label):
    with pytest.raises(OmniError, match=f"cannot sample from models of type {label}"):
        TorchEngine(load_policy(str(models.causal(name, tmp_path))))
