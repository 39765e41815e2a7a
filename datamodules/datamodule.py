"""Serves the data sets to Lightning, as empty steps that the rollout callback fills."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningDataModule

from omni.datamodules.bad_rows import MAX_BAD_FRACTION
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.settings import DatasetSettings
from omni.datamodules.sources import Source, UnreadablePrompt, open_source
from omni.datamodules.stream import Concatenation, Slice, Stream
from omni.datamodules.tables.fetching import fetch_in_turn
from omni.datamodules.tables.files import could_be_hub_name
from omni.datamodules.tables.repositories import Commits
from omni.modules.distributed.seeds import run_seed
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Prompt
from omni.modules.types.rollouts import Step

log = logging.getLogger(__name__)

Datasets = str | dict[str, str | DatasetSettings]
Split = Literal["train", "validation"]

_VAL_PROMPTS_PER_BATCH = 512  # enough to keep an engine busy, and a bound on the features held at once


class PromptDataModule(LightningDataModule):
    def __init__(
        self,
        train: Datasets = "builtin:colors",
        val: Datasets | None = None,
        *,
        prompts_per_step: int = 8,
        prompt_template: str | None = None,
        rewards: list[RewardSettings] | None = None,
        val_fraction: float = 0.05,
        max_val_prompts: int | None = 256,
        max_bad_fraction: float = MAX_BAD_FRACTION,
        shuffle: bool = True,
        media_roots: list[str] | None = None,
        allow_media_urls: bool = False,
    ) -> None:
        """The prompts, and how their responses are graded.

        Args:
            train: A file, a folder, a hub name or a `builtin:` data set; or a mapping from names to those, or to
                a `path` with settings of its own.
            val: The same, for validation. Unset, `val_fraction` of the training rows is held out.
            prompts_per_step: Prompts drawn in each step, over all ranks.
            prompt_template: Text around `{question}`; other braces are kept. Unset, each layout has its own.
            rewards: The parts of the reward, each a `name`, a `weight` and `options`. Unset, each layout has its own.
            val_fraction: Share of the training rows to hold out if `val` is unset. 0 turns validation off.
            max_val_prompts: Limit on each validation set. The same random rows are used every time.
            max_bad_fraction: Share of a data set's rows that may be unusable, and are skipped. More stop the run.
            shuffle: Draw the training rows in a new random order in each epoch.
            media_roots: Folders that rows may take media from, besides the data file's own.
            allow_media_urls: Download media that rows name by http or https. Rows then choose which hosts are asked.
        """
        super().__init__()
        require(prompts_per_step >= 1, f"data.prompts_per_step is {prompts_per_step}; it must be at least 1.")
        require(0 <= val_fraction < 1, f"data.val_fraction is {val_fraction}; it must be at least 0 and below 1.")
        require(max_val_prompts is None or max_val_prompts >= 1, "data.max_val_prompts must be at least 1, or null.")
        require(0 <= max_bad_fraction < 1, "data.max_bad_fraction must be at least 0 and below 1.")
        require(train, "data.train is empty. Give a file, a folder or a hub name.")
        _check_weights(train)
        self.train, self.val, self.prompts_per_step = train, val, prompts_per_step
        self.prompt_template, self.rewards, self.media_roots = prompt_template, rewards, media_roots or []
        self.val_fraction, self.max_val_prompts, self.shuffle = val_fraction, max_val_prompts, shuffle
        self.allow_media_urls, self.max_bad_fraction = allow_media_urls, max_bad_fraction
        self._commits: Commits = {}

    def setup(self, stage: str) -> None:
        train = self._open("train") if stage == "fit" or not self.val else []
        if self.val:
            val = [source.split_off(self._val_size(len(source)))[0] for source in self._open("validation")]
            for name in {source.name for source in val if source.first_row in {other.first_row for other in train}}:
                log.warning("The validation set `%s` is also training data, so nothing is held out.", name)
        else:
            pairs = [self.hold_out(source) for source in train]
            val, train = [held for held, _ in pairs if len(held)], [rest for _, rest in pairs]
        require(val or stage == "fit", "There is nothing to validate on. Set data.val, or raise data.val_fraction.")
        self.val_rows = Concatenation(val)
        if stage == "fit":
            seed = run_seed()
            self.stream = Stream(train, seed if self.shuffle else None)
        if self.trainer is None or self.trainer.is_global_zero:
            held_out = " (held out)" if val and not self.val else ""
            training = f"Training rows: {_describe(train)}. " if stage == "fit" else ""
            log.info("%sValidation rows%s: %s.", training, held_out, _describe(val))

    def prompts(self, split: Split = "train") -> Iterator[Prompt]:
        """The usable rows of a split, once and in order, to look at. It does not move a run's place in the data."""
        require(split in ("train", "validation"), f"The split is `train` or `validation`, not `{split}`.")
        if not hasattr(self, "stream"):
            self.setup("fit")
        sources = self.stream.sources if split == "train" else self.val_rows.sources
        prompts = (source.draw(index) for source in sources for index in range(len(source)))
        return (prompt for prompt in prompts if not isinstance(prompt, UnreadablePrompt))

    def datasets(self, split: Split) -> dict[str, DatasetSettings]:
        """By name, with the settings that they inherit."""
        entries = (self.train if split == "train" else self.val) or {}
        if not isinstance(entries, dict):
            entries = {Path(str(entries).removeprefix("builtin:").replace("\\", "/")).stem or "data": str(entries)}
        found = {}
        for name, entry in entries.items():
            settings = entry if isinstance(entry, DatasetSettings) else DatasetSettings(str(entry))
            found[name] = replace(
                settings,
                prompt_template=settings.prompt_template or self.prompt_template,
                rewards=self.rewards if settings.rewards is None else settings.rewards,
            )
        return found

    def hold_out(self, source: Source) -> tuple[Source, Source]:
        """Its rows for validation, if `val` is unset, and those for training."""
        return source.split_off(self._val_size(min(round(self.val_fraction * len(source)), len(source) - 1)))

    def train_dataloader(self) -> "Steps":
        several = len(self.stream.sources) > 1
        return Steps(self._total_steps(), lambda _: Step(self.stream, self.prompts_per_step, several))

    def val_dataloader(self) -> Any:
        rows = range(len(self.val_rows))
        batches = [rows[start : start + _VAL_PROMPTS_PER_BATCH] for start in rows[::_VAL_PROMPTS_PER_BATCH]]
        if not batches:
            return []
        return Steps(len(batches), lambda index: Step(Slice(self.val_rows, batches[index]), len(batches[index])))

    def state_dict(self) -> dict[str, Any]:
        if not hasattr(self, "stream"):
            return {}
        commits = {"hub_commits": dict(self._commits)} if self._commits else {}
        return {"position": self.stream.position, **commits}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if hasattr(self, "stream"):
            self._return_to(state_dict.get("hub_commits", {}))
            self.stream.position = state_dict["position"]

    def _return_to(self, stored: Commits) -> None:
        """Reopens data sets that have changed on the hub, since a checkpoint's position counts the rows that it saw."""
        latest = self._commits
        moved = {name: commit for name, commit in stored.items() if latest.get(name, commit) != commit}
        if not moved:
            return
        self._commits = latest | moved
        try:
            self.setup("fit")
            outcome = "The run keeps the rows that it began with."
        except OmniError:
            self._commits = latest
            outcome = "The earlier commit cannot be had, so the run goes on with the new rows, in another order."
        if self.trainer is None or self.trainer.is_global_zero:
            log.warning("%s changed on the hub since the checkpoint. %s", " and ".join(moved), outcome)

    def _total_steps(self) -> int:
        """The whole run is one pass over the loader: an epoch is only a way to state its length."""
        per_epoch = max(len(self.stream) // self.prompts_per_step, 1)
        if self.trainer is None:
            return per_epoch
        epochs, steps = self.trainer.max_epochs, self.trainer.max_steps
        limits = [steps] if steps >= 0 else []
        if epochs is not None and epochs >= 0:
            limits.append(epochs * per_epoch)
        require(limits, "The run has no end. Set trainer.max_steps or trainer.max_epochs.")
        return min(limits)

    def _val_size(self, available: int) -> int:
        return min(available, self.max_val_prompts or available)

    def _open(self, split: Split) -> list[Source]:
        datasets = self.datasets(split)

        def open_one(name: str, max_bad_fraction: float | None) -> Source:
            return open_source(
                name, datasets[name], split, self.media_roots, self.allow_media_urls, max_bad_fraction, self._commits
            )

        on_hub = [name for name, settings in datasets.items() if could_be_hub_name(settings.path)]
        if on_hub and self.trainer is not None:
            fetch_in_turn(self.trainer, lambda: [open_one(name, None) for name in on_hub], self._commits)
        return [open_one(name, self.max_bad_fraction) for name in datasets]


class Steps:
    """A loader with a length, which Lightning does not read ahead of the weights."""

    def __init__(self, length: int, make: Callable[[int], Step]) -> None:
        self._length, self._make = length, make

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Step]:
        return map(self._make, range(self._length))


def _check_weights(train: Datasets) -> None:
    entries = train if isinstance(train, dict) else {}
    weights = {name: entry.weight if isinstance(entry, DatasetSettings) else None for name, entry in entries.items()}
    if all(weight is None for weight in weights.values()):
        return
    for name, weight in weights.items():
        require(weight is not None, f"data.train.{name} has no weight. Give every data set one, or none of them.")
        require(0 < (weight or 0) < math.inf, f"data.train.{name} has the weight {weight}; it must be above 0.")


def _describe(sources: list[Source]) -> str:
    return ", ".join(f"{len(source)} of {source.name}" for source in sources) or "none"
