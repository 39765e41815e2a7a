"""What differs between model families. The base class serves text-only causal models."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import PIL.Image
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.frames import VideoPlan
from omni.modules.families.layers import Layers
from omni.modules.families.remote_code import explained_imports
from omni.modules.families.text.chat import Chat
from omni.modules.families.text.given_template import write_template
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.saved_files import write_eos_token
from omni.modules.types import Arguments
from omni.modules.types.prompts import Audio, Video
from omni.modules.types.rollouts import Encoded, Media
from omni.modules.types.samples import Tokens


class Family(Chat):
    """One kind of model: how it is recognised and loaded, what it takes as input, and how vLLM serves it.

    `load_family` makes one for a checkpoint. It holds the config and the tokenizer but no weights, so it loads in a
    moment. What concerns its conversations is in `Chat`. docs/families.md says how to add one.
    """

    model_class: Any = AutoModelForCausalLM
    layers_class: ClassVar[type[Layers]] = Layers
    builtin_models: ClassVar[Mapping[str, Callable[[], Path]]] = {}  # by `model.name_or_path`: what makes the folder
    side_files: ClassVar[tuple[str, ...]] = ()  # files that look like weights, but that an export copies as they are
    loads_whole_model = True  # False: the checkpoint has parts that are never loaded, and that an export copies
    # The tests compare these model types with their own forward pass. A run compares any other as it starts.
    tested_model_types: ClassVar[tuple[str, ...]] = ("llama",)

    media_note = ""  # a clause that recommends this family to a user whose model takes no video or sound
    position_inputs: tuple[str, ...] = ()  # those of `Media.inputs` that `positions` reads
    # How many frames of a long video the tower takes at a time, through `plan_video`. None: it takes any video whole.
    frames_per_run: int | None = None

    engine_takes_features = True  # False: the engine needs raw images, and its own towers
    # True: the engine gets `positions` beside the features, which may hold levels for deeper layers too. It needs that
    # where positions have several axes, and then asks neither `engine_media_arguments` nor `engine_input`.
    engine_takes_positions = False
    engine_takes_spans = False  # True: the tokens of an image or a frame see each other, so it gets each in one piece
    engine_reporter = ""  # the submodule of vLLM's model whose list of loaded weights tells that a refit was complete

    def __init__(self, path: str, config: Any, settings: PolicySettings) -> None:
        self.adapter: Any = None  # the `PeftFolder` that `load_family` was given in place of this model, if any
        self.layers = self.layers_class(config.get_text_config())
        limit: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.max_positions = limit
        require(
            limit is None or settings.context_length <= limit,
            f"model.policy.context_length is {settings.context_length}, but {path} knows only {limit} positions. "
            "Lower it.",
        )
        super().__init__(path, config, settings)

    # Loading

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        """Whether a checkpoint whose `config.json` has these fields belongs to this family."""
        return True

    @classmethod
    def load_config(cls, path: str, fields: Mapping[str, Any], settings: PolicySettings) -> Any:
        try:
            with explained_imports(path):
                return AutoConfig.from_pretrained(path, trust_remote_code=settings.trust_remote_code)
        except ValueError as error:
            remedy = first_line(error)
            if "auto_map" in fields and not settings.trust_remote_code:
                remedy = "It brings its own code: read that, then set model.policy.trust_remote_code to true."
            label = fields.get("model_type")
            raise OmniError(f"transformers cannot load {path} (model type {label}). {remedy}") from error

    def decoder(self, model: Any) -> nn.Module:
        """The language model without its output head."""
        decoder = model.get_decoder()
        has_head = hasattr(decoder, "lm_head") and hasattr(decoder, "model")  # as Llama 4's
        return decoder.model if has_head else decoder

    def head(self, model: Any) -> nn.Linear:
        return model.get_output_embeddings()

    def trains_tower_weight(self, name: str) -> bool:
        """Whether a parameter outside the language model is trained."""
        return self.settings.train_audio if "audio" in name else self.settings.train_vision

    # Media

    def is_media(self, ids: Tensor) -> Tensor:
        """Where in `ids` features take the place of token embeddings."""
        return torch.zeros_like(ids, dtype=torch.bool)

    def image_limits(self, sizes: Sequence[tuple[int, int]], budget: int) -> list[int | None]:
        """For each image, a token limit that brings them all within `budget`, or None to leave it as it is."""
        return [None] * len(sizes)

    def image_grid(self, size: tuple[int, int], limit: int | None) -> tuple[int, int] | None:
        """The rows and columns of tokens that an image gets under `limit`. None if its images cannot shrink."""
        return None

    def process_image(self, image: PIL.Image.Image, limit: int | None) -> Media:
        raise NotImplementedError("a text-only model has no image processor")

    def process_video(self, video: Video) -> Media:
        raise NotImplementedError("this family has no video processor")

    def plan_video(self, video: Video) -> VideoPlan:
        """The text and the frames that `process_video` would give a video of more than `frames_per_run` frames.

        The encoder then calls `process_frames` and `features` for one run of them after another, on any rank, and joins
        the features. That is right only if the runs do not see each other in the tower, and `positions` reads no
        inputs. A subclass that overrides `process_video` or `features`, but not this method, gets its videos whole.
        """
        raise NotImplementedError("this family takes its videos whole")

    def process_frames(self, frames: Iterable[Tensor]) -> Media:
        """The tower's inputs for one run of a plan, from frames of bytes, [1, 3, height, width]. Its text is unused."""
        raise NotImplementedError("this family takes its videos whole")

    def process_audio(self, audio: Audio) -> Media:
        raise NotImplementedError("this family has no audio processor")

    def features(self, model: Any, media: Media) -> Tensor:
        """Run the tower for `media.kind`. Returns [media tokens, width]."""
        raise NotImplementedError("a text-only model has no tower")

    def feature_levels(self) -> int:
        """How many times as wide as a token's embedding its features are, for the memory plan."""
        return 1

    def without_pixels(self, media: Media) -> Media:
        """`media` with only those inputs that are still needed once a frozen tower has seen it."""
        kept = {name: value for name, value in media.inputs.items() if name in self.position_inputs}
        return replace(media, inputs=kept)

    def positions(self, model: Any, ids: Tensor, media: Sequence[Media]) -> Tensor:
        """The position of each token, [axes, L]."""
        return torch.arange(len(ids))[None]

    def insert_features(self, embeddings: Tensor, is_media: Tensor, features: Tensor) -> Arguments:
        """The decoder's arguments for token embeddings [B, L, width] with features at the marked positions."""
        return {"inputs_embeds": embeddings.masked_scatter(is_media[..., None], features)}

    def decoder_inputs(self, decoder: Any, tokens: Tokens) -> Arguments:
        """What the decoder needs to know of these tokens beside their embeddings and positions."""
        return {}

    def own_inputs(self, prompt: Encoded, images: Sequence[PIL.Image.Image]) -> Mapping[str, Tensor]:
        """The arguments with which the model's own forward pass computes `prompt`, for the start-up comparison."""
        return {"input_ids": prompt.ids[None]}

    def processor_differences(self, folder: Path) -> Arguments:
        """The settings of the processor saved in `folder` that this one has otherwise, as `processor_kwargs`."""
        return {}

    def save_processor(self, folder: Path) -> None:
        """Write `processor_kwargs` into a copy of the checkpoint's files."""

    def save_settings(self, folder: Path) -> None:
        """Make a copy of the checkpoint's files see prompts as the run did: with its processor and chat template."""
        if self.settings.processor_kwargs:
            self.save_processor(folder)
        if self._given_template:
            write_template(self._given_template, folder)
        if self.added_stop_ids:
            write_eos_token(self.tokenizer.eos_token, folder)

    # vLLM

    def engine_model(self, scratch: Path, for_server: bool = False) -> tuple[str, Arguments]:
        """The folder from which vLLM builds an empty model, and the arguments that it needs for this family.

        `scratch` is an empty folder that lasts as long as the engine. A server's arguments must fit a command line.
        """
        return self.path, {"trust_remote_code": self.settings.trust_remote_code}

    def engine_name(self, name: str) -> str:
        """What vLLM calls the tensor that has this name in the checkpoint. Empty if it has and gets none."""
        return name

    def engine_media_arguments(self) -> Arguments:
        """vLLM's arguments for a model that takes media. With every limit at 0, it builds no towers."""
        return {"limit_mm_per_prompt": {"video": 0, "audio": 0, "image": 0}, "enable_prompt_embeds": True}

    def check_engine_prompt(self, prompt: Encoded, on_gpu: bool) -> None:
        """Refuse a prompt with media that vLLM would compute otherwise than the trainer."""

    def engine_input(self, prompt: Encoded) -> Arguments:
        """What vLLM generates from, for a prompt with media: its ids, and the features of the trainer's towers."""
        features = torch.cat([media.features for media in prompt.media if media.features is not None])
        embeddings = features.new_zeros(len(prompt), features.shape[1])
        embeddings[prompt.is_media] = features
        return {
            "prompt_token_ids": prompt.ids.tolist(),
            "prompt_embeds": embeddings,
            "prompt_is_token_ids": (~prompt.is_media).tolist(),
        }

    def engine_patches(self) -> int:
        """The patches of the largest image that a tower of the engine's own may get, for the memory plan."""
        return 0
