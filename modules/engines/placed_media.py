"""Media for vLLM as the trainer has placed it: its features, at its positions.

vLLM's `prompt_embeds` cannot carry positions with several axes, features that enter deeper layers, or where an image
begins and ends. So a prompt travels as an input that is already processed, and up to three methods of vLLM's model read
it. Both model runners call these, in the trainer's process and in a server. No tower is built, and no processor runs.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni.modules.families.family import Family
from omni.modules.types import Arguments
from omni.modules.types.rollouts import Encoded

ENGINE_ARGUMENTS = {"limit_mm_per_prompt": {"image": 0, "video": 0, "audio": 0}, "enable_mm_embeds": True}

_LONGEST_PIECE = 256  # tokens. Without a tower, vLLM refuses an item that is longer than one of its batches.


class _Piece(NamedTuple):
    """Neighbouring tokens of one image, video or sound. vLLM takes each for an item."""

    modality: str  # `image` stands for video too
    start: int
    features: Tensor
    key: str  # by which vLLM caches the features, and all that follows them in the prompt


# The trainer's side


def engine_input(family: Family, prompt: Encoded) -> Arguments:
    """What vLLM generates from, for a prompt with media."""
    from vllm.inputs import mm_input
    from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

    items: dict[str, list[Any]] = {}
    keys: dict[str, list[str]] = {}
    places: dict[str, list[Any]] = {}
    for index, piece in enumerate(_pieces(prompt, family.engine_takes_spans)):
        positions = None if index else prompt.positions  # the first item brings those of the whole prompt
        items.setdefault(piece.modality, []).append(_item(piece.features, positions))
        keys.setdefault(piece.modality, []).append(piece.key)
        places.setdefault(piece.modality, []).append(PlaceholderRange(piece.start, len(piece.features)))
    given = mm_input(prompt.ids.tolist(), MultiModalKwargsItems(items), keys, places)
    return dict(given)


def enqueue(llm: Any, inputs: Sequence[Arguments], parameters: Sequence[Any]) -> None:
    """As `LLM.enqueue`, which would keep nothing but the ids of an input from `engine_input`, in silence."""
    rendered = (given if "mm_kwargs" in given else llm._preprocess_cmpl_one(given) for given in inputs)
    llm._render_and_add_requests(rendered, parameters)


def route_features(family: Family, prompt: Encoded) -> Arguments:
    """The same as JSON, for the `features` of a server's token route."""
    from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import encode_mm_kwargs_item

    given = engine_input(family, prompt)
    places = {
        modality: [{"offset": place.offset, "length": place.length} for place in own]
        for modality, own in given["mm_placeholders"].items()
    }
    items = {modality: list(map(encode_mm_kwargs_item, own)) for modality, own in given["mm_kwargs"].items()}
    return {"mm_hashes": given["mm_hashes"], "mm_placeholders": places, "kwargs_data": items}


def _pieces(prompt: Encoded, keeps_spans: bool) -> Iterator[_Piece]:
    sizes = [len(media.features) for media in prompt.media if media.features is not None]
    places_by_media = prompt.is_media.nonzero()[:, 0].split(sizes)
    for media, places in zip(prompt.media, places_by_media, strict=True):
        assert media.features is not None
        modality = "audio" if media.kind == "audio" else "image"
        longest = len(places) if keeps_spans and modality == "image" else _LONGEST_PIECE
        after_gaps = (places.diff() > 1).nonzero()[:, 0] + 1  # time stamps stand between a video's frames
        done = 0
        for run in places.tensor_split(after_gaps):
            for piece in run.split(longest):
                positions = hashlib.sha256(prompt.positions[:, piece].numpy().tobytes()).hexdigest()
                features = media.features[done : done + len(piece)]
                yield _Piece(modality, int(piece[0]), features, f"{media.features_digest}-{done}-{positions}")
                done += len(piece)


def _item(features: Tensor, positions: Tensor | None = None) -> Any:
    from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem

    fields = {"features": MultiModalFieldElem(features, MultiModalBatchedField())}
    if positions is not None:  # of an item that its prefix cache covers, vLLM hands on only what stays on the CPU
        fields["positions"] = MultiModalFieldElem(positions.contiguous(), MultiModalBatchedField(keep_on_cpu=True))
    return MultiModalKwargsItem(fields)


# The side of vLLM's worker


@cache
def patch_models() -> None:
    """Make every model that is built with `ENGINE_ARGUMENTS` from now on read such inputs."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    create_model = BaseModelLoader.create_model

    def create_reading_model(loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        model = create_model(loader, vllm_config, model_config, prefix)
        media = model_config.multimodal_config
        if not (media and media.enable_mm_embeds) or media.get_limit_per_prompt("image"):
            return model
        model.embed_multimodal = _given_features
        if model_config.uses_mrope:
            _add_deepstack(model, vllm_config.scheduler_config.max_num_batched_tokens, model_config.get_hidden_size())
            model.embed_input_ids = partial(_embed, model)
            model.get_mrope_input_positions = partial(_given_positions, model_config.mrope_num_dims)
        return model

    BaseModelLoader.create_model = create_reading_model


@contextmanager
def features_kept(worker: Any) -> Iterator[None]:
    """Stop a reload from dropping the features that a server's scheduler and its running requests still count on.

    They are keyed by their values, so that new weights cannot make them stale.
    """
    runner = worker.model_runner
    runner.reset_encoder_cache = lambda: None
    try:
        yield
    finally:
        del runner.reset_encoder_cache


def clear_deepstack(model: Any) -> None:
    """Zero what every pass adds to the first layers. Its memory comes back from a sleep with any content."""
    for level in getattr(model, "deepstack_input_embeds", None) or ():
        level.zero_()


def _add_deepstack(model: Any, tokens: int, width: int) -> None:
    """Give back the buffers for the features of deeper layers, which a model without a tower leaves out."""
    vision = getattr(model.config, "vision_config", None)
    if levels := len(getattr(vision, "deepstack_visual_indexes", None) or ()):
        model.deepstack_num_level = levels
        model.deepstack_input_embeds = [torch.zeros(tokens, width) for _ in range(levels)]
        model.deepstack_input_embeds_num_tokens = 0


def _given_features(features: Tensor | Sequence[Tensor], **_: Any) -> tuple[Tensor, ...]:
    return tuple(features)


def _embed(
    model: Any, input_ids: Tensor, multimodal_embeddings: Sequence[Tensor] | None = None, *, is_multimodal: Any = None
) -> Tensor:
    """The embeddings of one pass. Features that are wider go on with one level for each of the first layers."""
    if written := getattr(model, "deepstack_input_embeds_num_tokens", 0):  # a CUDA graph does not clear them
        model._clear_deepstack_input_embeds(written)
    embeddings = model.get_language_model().embed_input_ids(input_ids)
    if not multimodal_embeddings:
        return embeddings
    features = torch.cat(list(multimodal_embeddings)).to(embeddings.dtype)
    first, *deeper = features.split(embeddings.shape[-1], dim=-1)
    embeddings[is_multimodal] = first
    if deeper:
        levels = embeddings.new_zeros(len(deeper), *embeddings.shape)
        levels[:, is_multimodal] = torch.stack(deeper)
        model._set_deepstack_input_embeds(levels)
    return embeddings


def _given_positions(axes: int, input_tokens: Sequence[int], mm_features: Sequence[Any]) -> tuple[Tensor, int]:
    """The positions of `input_tokens`, and by how much that of each later token exceeds its index.

    The tokens of a request that was preempted go on beyond its prompt.
    """
    if not mm_features:
        return torch.arange(len(input_tokens)).expand(axes, -1), 0
    positions = mm_features[0].data["positions"].data.long().expand(axes, -1)
    length = positions.shape[1]
    shift = int(positions[:, -1].max()) + 1 - length
    later = torch.arange(length, len(input_tokens)) + shift
    return torch.cat([positions, later.expand(axes, -1)], dim=1), shift
