"""Against real vLLM. One engine per model serves all its tests, and `make test` starts only Omni's and Qwen's."""

import gc
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache

import pytest
import torch

from omni.datamodules.media.video import VideoFrames
from omni.modules import OmniError, VLLMSettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines import vllm_compat
from omni.modules.engines.engine import Request
from omni.modules.engines.vllm_engine import VLLMEngine, engine_arguments
from omni.modules.families.frames import frame_indices
from omni.modules.families.nemotron.config import restore_legacy_fields
from omni.modules.policy.batching import plain_batch
from omni.modules.types.prompts import Audio, Message, Video
from omni.modules.types.samples import Sample
from tests import processes
from tests.helpers import disagreement, encode, load_policy, perturb, picture, question
from tests.modules.engines.sampling_checks import assert_filters_as_in_torch, assert_stop_strings_end_rollouts
from tests.modules.rollout.episodes.playing import assert_agrees_on_every_turn
from tests.recordings import as_vllm_takes, everything, sound, video

pytestmark = pytest.mark.vllm

AGREES = 1e-4
SMALL = VLLMSettings(engine_kwargs={"kv_cache_memory_bytes": 128 << 20, "max_num_seqs": 16})
OPTIONS = {
    "omni": {"train_vision": True},
    # As models such as GLM-4V are served: from raw images. test_placed_media.py has this model with its own family.
    "qwen2.5-vl": {"train_vision": True, "family": "omni.modules.families.vision_language.MultiAxis"},
    "smolvlm": {"processor_kwargs": {"do_image_splitting": False}},
}


def agrees(differences):
    """At every token, since a median alone would pass with half of them wrong."""
    return differences.median() < AGREES and differences.max() < 10 * AGREES


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def running(checkpoint):
    """A policy with its initial weights, and its engine, refitted."""
    engines = []

    @cache
    def start(kind):
        policy = load_policy(checkpoint(kind), **OPTIONS.get(kind, {}))
        engines.append(VLLMEngine(policy, SMALL, 8192 if kind == "omni" else 1024, Ranks()))
        return policy, engines[-1], {name: tensor.clone() for name, tensor in policy.state_dict().items()}

    def reset(kind):
        policy, engine, initial = start(kind)
        policy.load_state_dict(initial)
        engine.refit()
        return policy, engine

    yield reset
    for engine in engines:
        engine.close()


@pytest.mark.parametrize(
    ("kind", "images"), [("omni", 0), ("omni", 1), ("omni", 3), slow("llama", 0), slow("smolvlm", 1)]
)
def test_engine_and_trainer_agree_after_a_refit_and_only_then(running, kind, images):
    """`generate` also compares the engine's prompt ids with the trainer's, which shows placeholders expanded twice."""
    policy, engine = running(kind)
    encoded = encode(policy, question(images))
    assert agrees(disagreement(policy, engine, encoded))
    perturb(policy.decoder, 0.1)
    assert disagreement(policy, engine, encoded).median() > 100 * AGREES
    engine.refit()
    assert agrees(disagreement(policy, engine, encoded))


@pytest.mark.parametrize("kind", ["omni", slow("v2-dense")])
def test_engine_and_trainer_agree_on_video_and_sound(running, kind):
    """Frames, timestamps and audio lengths must be the same on both sides."""
    policy, engine = running(kind)
    encoded = encode(policy, everything() if kind == "omni" else (Message("user", (video(3), picture(), "Which?")),))
    assert agrees(disagreement(policy, engine, encoded))


@pytest.mark.parametrize(("kind", "media"), [("omni", ("image", "video", "audio")), slow("qwen2.5-vl", ("image",))])
def test_engine_and_trainer_agree_on_every_turn_of_episodes(running, kind, media):
    assert_agrees_on_every_turn(*running(kind), media)


@pytest.mark.parametrize("kind", ["omni", slow("smolvlm")])
def test_the_engine_holds_no_towers_and_sees_the_features(running, kind):
    policy, engine = running(kind)
    held = engine.llm.apply_model(lambda model: [name for name, _ in model.named_parameters()])[0]
    assert not [name for name in held if "vision" in name or "sound" in name or "mlp1" in name]
    encoded, other = (encode(policy, question(1, seed)) for seed in (0, 1))
    assert torch.equal(encoded.ids, other.ids)
    # Were the features ignored, or a cached prefix of equal ids reused, one of the two would fail.
    assert all(agrees(disagreement(policy, engine, item)) for item in (encoded, other))


@pytest.mark.parametrize("kind", ["omni", slow("llama")])
def test_a_group_shares_its_prefill_and_nothing_stale(running, kind):
    policy, engine = running(kind)
    block = engine.llm.llm_engine.vllm_config.cache_config.block_size
    encoded, other = (encode(policy, question(kind == "omni", seed, "Why? " * 120)) for seed in (0, 1))
    seen = []
    (norm,) = engine.llm.apply_model(lambda m: [part for name, part in m.named_modules() if "norm" in name][-1])
    with norm.register_forward_pre_hook(lambda _, args: seen.append(len(args[0]))):
        engine.generate([Request(encoded, 8, 1)], 1.0, seed=0)
    assert len(encoded) <= sum(seen) <= len(encoded) + 7 * block < 3 * len(encoded)
    for item in (encoded, other):  # the same ids, with another picture
        assert disagreement(policy, engine, item).mean() < AGREES
    perturb(policy.decoder, 0.1)
    engine.refit()
    assert disagreement(policy, engine, encoded).mean() < AGREES


def agree_in_turn(*paths):
    for policy in map(load_policy, paths):
        with closing(VLLMEngine(policy, SMALL, 1024, Ranks())) as engine:
            engine.refit()
            assert agrees(disagreement(policy, engine, encode(policy, question())))


@pytest.mark.slow
def test_a_model_with_experts_starts_in_a_process_that_has_served_a_dense_one(checkpoint):
    """As in a notebook, or under `omni eval --against`."""
    assert processes.finish(processes.start(agree_in_turn, checkpoint("llama"), checkpoint("omni"))) == 0


@pytest.mark.parametrize("kind", ["omni", "qwen2.5-vl", slow("llama")])
def test_a_refit_moves_no_weight_or_buffer(running, kind):
    """A CUDA graph reads them by their addresses. The old tensors are kept here, so no new one can take their place."""
    policy, engine = running(kind)
    (model,) = engine.llm.apply_model(lambda model: model)
    held = {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    before = {name: tensor.clone() for name, tensor in held.items()}
    perturb(policy.decoder, 0.1)
    engine.refit()
    assert vllm_compat.addresses(model) == {name: tensor.data_ptr() for name, tensor in held.items()}
    assert sum(not torch.equal(held[name], before[name]) for name in held) > 5


def test_every_tensor_reaches_the_engine(running):
    """From dummy weights, one kind of tensor at a time, the router's bias included."""
    policy, engine = running("omni")
    encoded = encode(policy, question(1))
    tensors = policy.model.language_model.state_dict()
    kinds = {"".join(filter(lambda c: not c.isdigit(), name)): tensor for name, tensor in tensors.items()}
    assert any("e_score_correction_bias" in kind for kind in kinds)
    generator = torch.Generator().manual_seed(0)
    for kind, tensor in kinds.items():
        tensor += 0.5 * tensor.abs().mean().clamp(min=0.2) * torch.randn(tensor.shape, generator=generator)
        assert disagreement(policy, engine, encoded, count=2).mean() > AGREES, kind
        engine.refit()
        assert agrees(disagreement(policy, engine, encoded, count=2)), kind


@pytest.mark.parametrize("part", ["k_proj", "1.mixer.experts.up_proj", "e_score_correction_bias"])
def test_a_missing_name_is_an_error(running, part):
    """The engine would otherwise keep an old weight in silence."""
    policy, engine = running("omni")
    with pytest.raises(OmniError, match=f"were not sent.*{part}"):
        engine.load_weights(item for item in policy.engine_weights() if part not in item[0])
    with pytest.raises(OmniError, match="holds no weights"):
        disagreement(policy, engine, encode(policy, question()))


def test_an_unknown_name_is_an_error(running):
    """Its weight would otherwise never reach the engine."""
    policy, engine = running("omni")
    with pytest.raises(OmniError, match=r"unknown.*language_model\.adapter"):
        engine.load_weights([*policy.engine_weights(), ("language_model.adapter", torch.zeros(1))])


def test_a_name_that_vllm_ignores_is_an_error(running, monkeypatch):
    """As after an upgrade that renames a tensor on one side only."""
    policy, engine = running("omni")
    weights = {name.replace("language_model.lm_head", "head"): tensor for name, tensor in policy.engine_weights()}
    monkeypatch.setattr(engine, "_shapes", {name: tensor.shape for name, tensor in weights.items()})
    with pytest.raises(OmniError, match=r"received nothing.*lm_head"):
        engine.load_weights(weights.items())


@torch.no_grad()
def test_ban_and_temperature_enter_both_sides_alike(running):
    """The model would sample little but media tokens."""
    policy, engine = running("omni")
    policy.head.weight[policy.banned_ids, 0] = 5.0
    engine.refit()
    differences = disagreement(policy, engine, encode(policy, question(1)), temperature=0.6, count=8)
    assert differences.isfinite().all()
    assert agrees(differences)


def test_rollouts_end_at_a_stop_token_or_the_limit_and_follow_the_seed(running):
    policy, engine = running("omni")
    request = Request(encode(policy, question(1)), 16, 12)
    first, again, other = (engine.generate([request], 1.0, seed)[0] for seed in (1, 1, 2))
    assert {rollout.truncated for rollout in first} == {False, True}
    assert all(len(r.ids) == 12 if r.truncated else r.ids[-1] in policy.stop_ids for r in first)
    tokens = [[rollout.ids.tolist() for rollout in rollouts] for rollouts in (first, again, other)]
    assert tokens[0] == tokens[1] != tokens[2]


def test_filters_cut_what_they_cut_in_the_torch_engine(running):
    assert_filters_as_in_torch(*running("omni"))


def test_stop_strings_end_rollouts_where_they_do_in_the_torch_engine(running):
    assert_stop_strings_end_rollouts(*running("omni"), continues=True)


def assert_rollouts_follow_their_own_seeds(policy, engine):
    """Returns a request and its tokens, for further comparisons."""
    request = Request(encode(policy, question(text="Why? " * 20)), 4, 8, seed=(1 << 62) - 100)
    other = Request(encode(policy, question(text="How so? " * 9)), 3, 5, seed=7)
    (alone,) = tokens_of(engine, [request])
    assert len(set(map(tuple, alone))) == 4
    assert tokens_of(engine, [other, request], seed=1)[1] == alone
    assert tokens_of(engine, [replace(request, count=1, seed=request.seed + 2)]) == [[alone[2]]]
    first, second = tokens_of(engine, [replace(request, seed=None)] * 2)
    assert first != second
    return request, alone


def tokens_of(engine, requests, seed=0):
    return [[rollout.ids.tolist() for rollout in rollouts] for rollouts in engine.generate(requests, 1.0, seed)]


@pytest.mark.parametrize("kind", ["omni", "qwen2.5-vl"])
def test_a_rollout_depends_neither_on_its_batch_nor_on_the_passes_of_its_prefill(running, monkeypatch, kind):
    policy, engine = running(kind)
    request, expected = assert_rollouts_follow_their_own_seeds(policy, engine)
    engine.refit()  # which empties the prefix cache
    scheduler = engine.llm.llm_engine.engine_core.engine_core.scheduler
    monkeypatch.setattr(scheduler, "max_num_scheduled_tokens", len(request.prompt) // 3)
    assert tokens_of(engine, [request]) == [expected]


@pytest.mark.parametrize(
    ("kind", "projector"), [("omni", "multi_modal_projector"), ("qwen2.5-vl", "model.visual.merger")]
)
def test_a_changed_projector_reaches_an_image_seen_before(running, kind, projector):
    """Old image features must not survive a refit, through features or through raw media."""
    policy, engine = running(kind)
    stale = encode(policy, question(2))
    assert agrees(disagreement(policy, engine, stale))
    perturb(policy.model.get_submodule(projector), 1.0)
    assert disagreement(policy, engine, stale).median() > 10 * AGREES
    engine.refit()
    assert agrees(disagreement(policy, engine, encode(policy, question(2))))


@pytest.mark.parametrize("images", [0, 1, 3])
def test_raw_media_gives_the_trainers_prompt(running, images):
    """Placeholders must not be expanded twice."""
    policy, engine = running("qwen2.5-vl")
    encoded = encode(policy, question(images))
    assert agrees(disagreement(policy, engine, encoded))
    if images:
        larger = replace(encoded.media[0], image=picture(size=(128, 128)).load())
        with pytest.raises(OmniError, match="another prompt"):
            disagreement(policy, engine, replace(encoded, media=(larger, *encoded.media[1:])))


SIZES = [(480, 320), (135, 99), (1604, 803), (4000, 3000)]


@pytest.mark.parametrize("context", [2048, slow(8192)])
@pytest.mark.parametrize("sizes", [*(slow([size]) for size in SIZES), SIZES], ids=str)
def test_both_sides_see_the_same_picture_with_room_to_answer(running, checkpoint, sizes, context):
    """The images have the released model's sizes."""
    _, engine = running("omni")
    policy = load_policy(checkpoint("omni"), processor_kwargs={"min_num_patches": 1024, "max_num_patches": 13312})
    images = [picture(seed, size) for seed, size in enumerate(sizes)]
    encoded = encode(policy, [Message("user", (*images, "Describe."))], context, new_tokens=context)
    assert len(encoded) <= 0.75 * context
    assert len(encoded.media) == len(sizes)
    assert agrees(disagreement(policy, engine, encoded, count=1, tokens=6))


@pytest.mark.parametrize("size", [*SIZES[:2], *map(slow, SIZES[2:])], ids=str)
def test_pixels_equal_those_of_vllms_own_processor(running, checkpoint, size):
    """What was trained on is what a served export will see."""
    running("omni")
    from vllm.transformers_utils.processors.nano_nemotron_vl import DynamicResolutionImageTiler as Tiler

    limits = {"min_num_patches": 1024, "max_num_patches": 13312}
    family = load_policy(checkpoint("omni"), processor_kwargs=limits).family
    statistics = {"norm_mean": family.images.mean, "norm_std": family.images.std}
    tiler = Tiler(max_model_len=8192, patch_size=16, downsample_ratio=0.5, **limits, **statistics)
    image = picture(size=size).load()
    theirs, _ = tiler._images_to_pixel_values_lst(text_prompt_length=20, images=[image])
    ours = family.process_image(image, None).inputs["pixel_values"]
    torch.testing.assert_close(ours, Tiler.stack(theirs, 16)[0], atol=1e-5, rtol=0)


@contextmanager
def served(policy, source, folder):
    """Plain vLLM, with its own towers and processor, on the policy's saved weights."""
    shutil.copytree(source, folder)
    policy.model.save_pretrained(folder / "saved")
    shutil.copy(folder / "saved" / "model.safetensors", folder)
    vllm_compat.prepare_environment(on_cpu=True)
    llm = vllm_compat.start_llm(
        str(folder),
        hf_overrides=restore_legacy_fields,
        dtype="bfloat16",
        max_model_len=1024,
        enforce_eager=True,
        enable_prefix_caching=False,
        logprobs_mode="processed_logprobs",
        limit_mm_per_prompt={"image": 3, "video": 1, "audio": 1},
        **SMALL.engine_kwargs,
    )
    with torch.compiler.set_stance("force_eager"):  # its processor would compile itself
        yield llm
    vllm_compat.shut_down(llm)


def as_raw(part):
    if isinstance(part, Video):
        return "video", as_vllm_takes(part, frame_indices(part.timing()[0], 32, 2))
    return ("audio", (part.samples(16000), 16000)) if isinstance(part, Audio) else ("image", part.load())


@pytest.mark.slow
@torch.no_grad()
def test_vllm_given_raw_media_agrees_in_bf16(checkpoint, tmp_path):
    """The yardstick is the trainer's own bf16 error. vLLM also rounds the residual stream and the experts."""
    policy = load_policy(checkpoint("omni-native"), torch.bfloat16)
    perturb(policy.decoder, 0.1)
    perturb(policy.model.multi_modal_projector, 0.1)
    policy.model.embed_audio.linear_2.weight *= 256  # as loud as the tokens, so that it matters
    policy.bfloat16().float()  # as an export rounds them, so that both sides have the same weights
    cases = [(question(count), question(count, seed=5)) for count in (1, 3)]
    for first, other in ((video(5), VideoFrames("other", [picture()] * 5, fps=30)), (sound(2), sound(2, pitch=3000))):
        cases.append(([Message("user", (first, "Which?"))], [Message("user", (other, "Which?"))]))
    with served(policy, checkpoint("omni-native"), tmp_path / "export") as llm:
        from vllm import SamplingParams

        sampling = SamplingParams(n=16, max_tokens=12, logprobs=0, logit_bias=dict.fromkeys(policy.banned_ids, -100))
        for messages, other_messages in cases:
            encoded = encode(policy, messages)
            kinds, items = zip(*(as_raw(part) for part in messages[0].parts if not isinstance(part, str)), strict=True)
            (output,) = llm.generate({"prompt": encoded.text, "multi_modal_data": {kinds[0]: list(items)}}, sampling)
            assert output.prompt_token_ids == encoded.ids.tolist()
            sampled = (pair for c in output.outputs for pair in zip(c.token_ids, c.logprobs, strict=True))
            theirs = torch.tensor([step[token].logprob for token, step in sampled])

            def ours(shown, dtype, output=output):
                policy.compute_in(dtype)
                seen = encode(policy, shown)
                return policy(
                    plain_batch([Sample.of_response(seen, torch.tensor(c.token_ids)) for c in output.outputs])
                )

            exact = ours(messages, torch.float32)
            rounding = (ours(messages, torch.bfloat16) - exact).abs().median()
            difference = (theirs - exact).abs().median()
            other_media = (theirs - ours(other_messages, torch.float32)).abs().median()
            assert difference < 3 * rounding < other_media, kinds


@pytest.mark.slow
def test_closing_an_engine_leaves_the_process_group_and_the_random_state(running):
    policy, survivor = running("llama")
    state = torch.get_rng_state()
    engine = VLLMEngine(policy, SMALL, 256, Ranks())
    assert torch.equal(state, torch.get_rng_state())
    engine.close()
    del engine
    gc.collect()
    assert torch.distributed.is_initialized()
    assert agrees(disagreement(policy, survivor, encode(policy, question())))


def test_the_engine_sleeps_and_wakes_by_the_gpu_protocol(running, monkeypatch):
    """The CPU worker frees nothing, but the scheduler pauses and the calls are checked as on a GPU."""
    policy, engine = running("omni")
    from vllm import EngineArgs

    assert EngineArgs(model=policy.family.path, **engine_arguments(policy, SMALL, 64, on_gpu=True)).enable_sleep_mode
    monkeypatch.setattr(engine, "_on_gpu", True)
    for _ in range(2):
        assert engine.sleep()
        assert engine.llm.llm_engine.is_sleeping()
        engine.refit()
        assert agrees(disagreement(policy, engine, encode(policy, question(1))))
        assert not engine.llm.llm_engine.is_sleeping()
