"""vLLM's own configuration and scheduler, given the arguments of a GPU engine and the sizes of the published Omni."""

import shlex
from types import SimpleNamespace

import pytest
import torch
import yaml

from omni.app.commands import run
from omni.modules import PolicySettings, VLLMSettings
from omni.modules.engines.vllm_engine import engine_arguments
from omni.modules.families.loading import empty_model, load_family
from omni.modules.policy.policy import Policy
from tests import real_sizes
from tests.helpers import ROOT

pytestmark = pytest.mark.vllm

RECIPES = {path.name: yaml.safe_load(path.read_text()) for path in sorted(ROOT.glob("configs/*.yaml"))}
MODELS = {name: recipe.get("model", {}).get("name_or_path", "") for name, recipe in RECIPES.items()}
OMNI_RECIPES = [name for name, model in MODELS.items() if "Nemotron-3-Nano-Omni" in model]
PROMPTS = 4
ROLLOUTS = 16


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = real_sizes.nemotron_omni(tmp_path_factory.mktemp("full-size"))
    family = load_family(folder, PolicySettings(context_length=8192))
    return Policy(family, empty_model(family), torch.bfloat16)


@pytest.fixture
def gpu_config(policy, running, tmp_path):
    """vLLM's configuration for these settings. `running` has made vLLM inspect models within this process."""
    from vllm import EngineArgs

    def configure(**settings):
        path, arguments = policy.family.engine_model(tmp_path)
        settings = VLLMSettings(**{"gpu_memory_utilization": 0.5} | settings)
        arguments |= engine_arguments(policy, settings, 8192, on_gpu=True)
        assert arguments.pop("enable_sleep_mode")  # the one thing that the CPU platform refuses
        gpu_defaults = {"max_num_batched_tokens": 16384, "max_num_seqs": 1024}
        return EngineArgs(model=path, **gpu_defaults | arguments).create_engine_config()

    return configure


@pytest.mark.parametrize("enforce_eager", [True, False])
def test_vllm_takes_the_gpu_arguments(gpu_config, enforce_eager):
    config = gpu_config(enforce_eager=enforce_eager)
    model = config.model_config
    assert (model.is_hybrid, model.is_moe, model.get_total_num_hidden_layers()) == (True, True, 52)
    assert model.enable_prompt_embeds
    assert not model.supports_multimodal_inputs
    assert config.cache_config.mamba_ssm_cache_dtype == "float32"
    assert config.kernel_config.moe_backend == "triton"
    assert config.kernel_config.enable_flashinfer_autotune is False


def test_the_servers_parser_takes_the_flags_of_omni_serve(policy, monkeypatch, capsys):
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from omni.app.serve import command as serve

    gpu = SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True))
    monkeypatch.setattr(serve, "torch", SimpleNamespace(**vars(torch) | vars(gpu)))
    monkeypatch.setattr(serve, "is_vllm_installed", lambda device: True)
    options = f"--model.name_or_path {policy.family.path} --model.vllm.enforce_eager false --dry-run"
    assert run(f"serve --config video-async.yaml {options}".split()) == 0
    variables, flags = map(shlex.split, capsys.readouterr().out.split(" vllm serve "))
    assert "VLLM_ALLREDUCE_USE_FLASHINFER=0" in variables
    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    validate_parsed_serve_args(parsed)
    arguments = AsyncEngineArgs.from_cli_args(parsed)
    assert (arguments.tensor_parallel_size, arguments.dtype) == (4, "bfloat16")
    assert arguments.weight_transfer_config.backend == "nccl"
    assert arguments.compilation_config.pass_config.fuse_allreduce_rms is False
    assert arguments.compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"
    assert arguments.compilation_config.mode == 0
    assert arguments.enable_flashinfer_autotune is False
    assert not arguments.enable_sleep_mode


@pytest.mark.parametrize("prompt_length", [350, 1500])
def test_with_prefix_caching_all_rollouts_start_and_share_their_prompt(gpu_config, prompt_length):
    cached = schedule(gpu_config(prefix_caching=True), prompt_length)
    assert len(cached) == PROMPTS * ROLLOUTS
    assert sum(cached.values()) > 0.85 * len(cached) * prompt_length
    # The prompts have equal ids and other images.
    assert [cached[prompt, 0] for prompt in range(PROMPTS)] == [0] * PROMPTS


def test_whole_blocks_alone_would_share_nothing_or_hold_rollouts_back(gpu_config):
    """The reason for `prefix_match_unit`. If this fails, vLLM has changed and may no longer need it."""
    config = gpu_config(prefix_caching=True)
    config.cache_config.prefix_match_unit = None
    assert sum(schedule(config, 350).values()) == 0
    assert len(schedule(config, 1500)) < PROMPTS * ROLLOUTS / 2


def test_without_prefix_caching_all_rollouts_start(gpu_config):
    cached = schedule(gpu_config(prefix_caching=False), 1500)
    assert list(cached.values()) == [0] * PROMPTS * ROLLOUTS


def test_no_omni_recipe_caches_prefixes():
    assert len(OMNI_RECIPES) >= 7
    assert [name for name in OMNI_RECIPES if RECIPES[name]["model"]["vllm"].get("prefix_caching", True)] == []


def test_the_asynchronous_recipe_has_a_prompt_for_every_server():
    recipe = RECIPES["video-async.yaml"]
    model = recipe["model"]
    servers = model["server"]["nodes"] * recipe["trainer"]["devices"] // model["vllm"]["tensor_parallel_size"]
    assert servers == recipe["data"]["prompts_per_step"] * (1 + model["rollout"]["max_age"])


def schedule(config, prompt_length, passes=20):
    """For each (prompt, rollout) that has started after these passes, its tokens from the cache."""
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, resolve_kv_cache_block_sizes
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

    layout = cache_layout(config)
    block_size, hash_size = resolve_kv_cache_block_sizes(layout, config)
    no_grammars = SimpleNamespace(accept_tokens=lambda *_, **__: True)
    scheduler = Scheduler(config, layout, no_grammars, block_size=block_size, hash_block_size=hash_size)
    init_none_hash(sha256)
    hasher = get_request_block_hasher(hash_size, sha256) if config.cache_config.enable_prefix_caching else None
    names = {}
    for prompt in range(PROMPTS):
        inputs = {
            "prompt_embeds": torch.full((prompt_length, 4), float(prompt)),
            "prompt_is_token_ids": [not 8 <= position < 288 for position in range(prompt_length)],
        }
        for rollout in range(ROLLOUTS):
            name = f"{prompt}.{rollout}"
            names[name] = (prompt, rollout)
            sampling = SamplingParams(max_tokens=2 * passes, ignore_eos=True)
            scheduler.add_request(Request(name, [40] * prompt_length, sampling, None, block_hasher=hasher, **inputs))
    cached = {}
    for _ in range(passes):
        batch = scheduler.schedule()
        cached |= {names[request.req_id]: request.num_computed_tokens for request in batch.scheduled_new_reqs}
        order = {name: index for index, name in enumerate(batch.num_scheduled_tokens)}
        tokens = [[41] if scheduler.requests[name].num_computed_tokens >= prompt_length else [] for name in order]
        scheduler.update_from_output(batch, ModelRunnerOutput(list(order), order, sampled_token_ids=tokens))
    return cached


def cache_layout(config, gpus=8):
    """That of one GPU in a team: a block of keys and values is as large as a Mamba state, in steps of 16 tokens."""
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator
    from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec, MambaSpec

    text = config.model_config.hf_text_config
    shapes = MambaStateShapeCalculator.mamba2_state_shape(
        tp_world_size=gpus,
        intermediate_size=text.mamba_num_heads * text.mamba_head_dim,
        n_groups=text.n_groups,
        num_heads=text.mamba_num_heads,
        head_dim=text.mamba_head_dim,
        state_size=text.ssm_state_size,
        conv_kernel=text.conv_kernel,
    )
    state = {"shapes": shapes, "dtypes": (torch.bfloat16, torch.float32)}
    heads = {"num_kv_heads": 1, "head_size": text.head_dim, "dtype": torch.bfloat16}
    step_bytes = FullAttentionSpec(block_size=16, **heads).page_size_bytes
    steps = -(-MambaSpec(block_size=-1, **state).page_size_bytes // step_bytes)
    cache = config.cache_config
    cache.block_size = 16 * steps
    assert cache.block_size == 528
    if cache.enable_prefix_caching:
        cache.mamba_block_size = cache.block_size
    cache.num_gpu_blocks = 4000
    mamba = MambaSpec(
        block_size=cache.mamba_block_size,
        page_size_padded=steps * step_bytes,
        mamba_cache_mode=cache.mamba_cache_mode,
        num_prefill_checkpoint_blocks=1,  # the GPU's scan can hand out a state from within a pass
        prefill_checkpoint_alignment=1,
        **state,
    )
    specs = [FullAttentionSpec(block_size=cache.block_size, **heads), *[mamba] * 4]
    groups = [KVCacheGroupSpec([f"layer {index}"], spec) for index, spec in enumerate(specs)]
    return KVCacheConfig(cache.num_gpu_blocks, [], groups)
