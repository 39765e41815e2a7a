"""Refuses, before any weights load, a model that cannot play the episodes of its data."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from omni.datamodules import PromptDataModule
from omni.datamodules.datamodule import Split
from omni.datamodules.sources import Source
from omni.datamodules.tools.builtin.catalog import BUILT_IN
from omni.datamodules.tools.schemas import name_in
from omni.datamodules.tools.settings import as_tools
from omni.modules.encoding.measuring import MeasuringEncoder
from omni.modules.encoding.tools.round_trip import Proof, round_trip
from omni.modules.errors import OmniError
from omni.modules.families.family import Family
from omni.modules.methods.grpo import GRPO
from omni.modules.types.prompts import Prompt

_MEDIA_OF_TOOLS = {"zoom": "image", "watch": "video", "listen": "audio"}
_ROWS_TRIED = 50


class RefuseUnplayable(Callback):
    """Lightning sets a callback up once the data is open, and before the model is loaded."""

    def __init__(self, data: PromptDataModule) -> None:
        self._data = data

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        data = self._data
        if not (isinstance(pl_module, GRPO) and data.has_tools):
            return
        held_out: Split = "validation" if data.val else "train"
        sources = [(source, data.datasets("train")) for source in data.stream.sources]
        if data.val or not sources:  # else they are rows of the same data sets
            sources += [(source, data.datasets(held_out)) for source in data.val_rows.sources]
        for source, datasets in sources:
            try:
                if source.toolbox is not None:
                    options = with_all_tools(first_prompts(source))
                    require_playable(pl_module.family, options, returned_media(datasets[source.name].tools))
            except OmniError as error:
                raise OmniError(f"The episodes of `{source.name}` cannot be played: {error}") from error


def require_playable(family: Family, template_kwargs: dict[str, Any], media: dict[str, str]) -> None:
    """Raise if the template cannot be bridged, or the model cannot take the `media` of `returned_media`.

    Whether each kind of value in a call is read back as it was written is left to `omni check`.
    """
    MeasuringEncoder(family, family.settings.context_length, 1).check_episodes(template_kwargs)
    for proof in round_trip(family, template_kwargs, {"text", *media}):
        if proof.fault and proof.name != "calls":
            raise OmniError(explained(proof, media))


def explained(proof: Proof, media: dict[str, str]) -> str:
    """A proof's fault, with the tool that it concerns."""
    if proof.name not in media:
        return str(proof.fault)
    tool = media[proof.name]
    return f"the {proof.name} that `{tool}` returns cannot be shown to the model. Remove `{tool}`, since {proof.fault}"


def returned_media(tools: Any) -> dict[str, str]:
    """For each kind of media that a built-in one of these entries of `data.tools` returns, that tool's name."""
    given = [getattr(entry.name, "function", None) or BUILT_IN.get(entry.name) for entry in as_tools(tools) or ()]
    return {kind: name for name, kind in _MEDIA_OF_TOOLS.items() if BUILT_IN[name] in given}


def first_prompts(source: Source) -> list[Prompt]:
    prompts = map(source.draw, range(len(source)))
    return list(islice((prompt for prompt in prompts if prompt.fault is None), _ROWS_TRIED))


def with_all_tools(prompts: Sequence[Prompt]) -> dict[str, Any]:
    """The first prompt's arguments for the chat template, with the tools of all, since rows may list their own."""
    tools = {name_in(tool): tool for prompt in prompts for tool in prompt.template_kwargs.get("tools") or ()}
    return dict(prompts[0].template_kwargs if prompts else {}) | ({"tools": list(tools.values())} if tools else {})
