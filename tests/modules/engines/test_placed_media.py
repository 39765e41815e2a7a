"""Real vLLM on the trainer's features and positions, wherever its scheduler and its caches cut a prompt."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from omni.modules import VLLMSettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines import placed_media
from omni.modules.engines.vllm_engine import VLLMEngine
from omni.modules.types.prompts import Message
from tests.helpers import disagreement, encode, load_policy, perturb, picture
from tests.modules.rollout.episodes.playing import assert_agrees_on_every_turn
from tests.recordings import video
from tests.tiny import qwen_vl

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

AGREES = 1e-4
BATCH = 300  # tokens
SMALL = VLLMSettings(
    engine_kwargs={"kv_cache_memory_bytes": 64 << 20, "max_num_seqs": 16, "max_num_batched_tokens": BATCH}
)
LARGE_IMAGES = {"size": {"shortest_edge": 32 * 32, "longest_edge": 1024 * 1024}}


def turn(*parts):
    return (Message("user", (*parts, "Which?")),)


def mixed(policy):
    """For Qwen2.5-VL, the time of the first clip runs past the end of the prompt."""
    return encode(policy, turn(video(12, fps=1, size=(96, 64)), "and", picture(), video(3), "Why? " * 10))


@pytest.fixture(scope="module", params=["qwen2.5-vl", "qwen3-vl"])
def started(request, checkpoint):
    policy = load_policy(checkpoint(request.param), train_vision=True, processor_kwargs=LARGE_IMAGES)
    with closing(VLLMEngine(policy, SMALL, 4096, Ranks())) as engine:
        yield policy, engine


@pytest.fixture
def running(started):
    started[1].refit()
    return started


def model_of(engine):
    return engine.llm.apply_model(lambda model: model)[0]


def test_the_engine_holds_no_tower_and_follows_a_trained_one(running):
    policy, engine = running
    assert not [name for name, _ in model_of(engine).named_parameters() if "visual" in name]
    stale = mixed(policy)
    assert disagreement(policy, engine, stale).max() < AGREES
    perturb(policy.model.model.visual)
    assert disagreement(policy, engine, stale).median() > 10 * AGREES
    assert disagreement(policy, engine, mixed(policy)).max() < AGREES


def test_an_image_may_be_longer_than_a_batch(running):
    policy, engine = running
    encoded = encode(policy, turn(picture(size=(800, 640)), video(4)))
    assert len(encoded.media[0].features) > BATCH
    assert disagreement(policy, engine, encoded).max() < AGREES


def test_the_prefix_cache_serves_a_prompt_again_but_not_its_features_at_other_positions(running):
    policy, engine = running
    encoded = mixed(policy)
    seen = []
    with model_of(engine).language_model.model.norm.register_forward_pre_hook(lambda _, x: seen.append(len(x[0]))):
        assert disagreement(policy, engine, encoded, count=1, tokens=1).max() < AGREES
        assert disagreement(policy, engine, encoded, count=1, tokens=1).max() < AGREES
    assert seen[0] == len(encoded) > 4 * seen[1]
    transposed = replace(encoded, positions=encoded.positions[[0, 2, 1]])
    assert disagreement(policy, engine, transposed).max() < AGREES


def test_episodes_fetch_images_and_clips(running):
    assert_agrees_on_every_turn(*running, ("image", "video"))


def test_a_refit_clears_what_a_sleep_has_left_for_the_deeper_layers(running):
    policy, engine = running
    levels = getattr(model_of(engine), "deepstack_input_embeds", [])
    assert len(levels) == policy.family.feature_levels() - 1
    for level in levels:
        level.fill_(torch.nan)
    engine.refit()
    assert disagreement(policy, engine, encode(policy, turn())).max() < AGREES


def features_of(engine, encoded):
    """As a model runner gets them."""
    from vllm import SamplingParams

    given = placed_media.engine_input(engine.policy.family, encoded)
    processor = engine.llm.llm_engine.input_processor
    return processor.process_inputs("0", given, SamplingParams(), supported_tasks=("generate",)).mm_features


def test_the_second_model_runner_gets_the_same_features_and_positions(running):
    """Its code, for a request that was preempted after five tokens, and whose first items lie in the prefix cache."""
    from vllm.multimodal.utils import strip_covered_mm_data
    from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner
    from vllm.v1.worker.gpu.mm.rope import RopeState

    policy, engine = running
    model = model_of(engine)
    encoded = mixed(policy)
    items = features_of(engine, encoded)
    runner = SimpleNamespace(model=model, device="cpu", cudagraph_manager=None)
    features = EncoderRunner.execute_mm_encoder(runner, [(item.modality, item.data) for item in items])
    assert torch.equal(torch.cat(features), torch.cat([media.features for media in encoded.media]))

    rows = []
    written = SimpleNamespace(stage_write=lambda _row, _start, values: rows.append(values))
    rope = SimpleNamespace(num_dims=3, prefill_positions=written, prefill_delta=SimpleNamespace(np={}))
    resumed = encoded.followed_by(encoded.of_tokens(torch.arange(5)))
    covered = strip_covered_mm_data(items, len(encoded) - 1, uses_mrope=True)
    RopeState.init_prefill_positions(rope, 0, model, resumed.ids.tolist(), covered)
    assert rows == resumed.positions.tolist()
    assert len(resumed) + rope.prefill_delta.np[0] == resumed.next_position


def test_vllms_own_processor_and_positions_agree_with_the_trainers(running):
    """As for a served export, given the same frames. The clip's time stays within its rows and columns."""
    from vllm import SamplingParams
    from vllm.engine.arg_utils import EngineArgs
    from vllm.renderers import renderer_from_config
    from vllm.v1.engine.input_processor import InputProcessor

    policy, engine = running
    clip = video(4, size=(96, 64))
    encoded = encode(policy, turn(clip, "and", picture()))
    frames, metadata = qwen_vl.sampled(clip, 4)
    timing = {"fps": 30, "duration": 4 / 30, "total_num_frames": 4, "frames_indices": metadata.frames_indices}
    media = {
        "video": (frames, timing | {"do_sample_frames": False, "video_backend": "opencv"}),
        "image": picture().load(),
    }
    export = Path(shutil.copytree(policy.family.path, "out"))
    policy.family.save_settings(export)
    config = EngineArgs(str(export.resolve()), max_model_len=1024, dtype="float32").create_engine_config()
    renderer = renderer_from_config(config)
    (given,) = renderer.render_cmpl([{"prompt": encoded.text, "multi_modal_data": media}])
    own = InputProcessor(config, renderer).process_inputs("0", given, SamplingParams(), supported_tasks=("generate",))
    assert own.prompt_token_ids == encoded.ids.tolist()
    model = model_of(engine)
    positions, _ = type(model).get_mrope_input_positions(model, own.prompt_token_ids, own.mm_features)
    assert torch.equal(positions, encoded.positions)
