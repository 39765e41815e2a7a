"""Serves the data sets to Lightning, as empty steps that the rollout callback fills."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningDataModule

from omni.datamodules.bad_rows import MAX_BAD_FRACTION
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.settings import DatasetSettings
from omni.datamodules.sources import Source, open_source
from omni.datamodules.stream import SinglePass, Stream
from omni.datamodules.tables.fetching import fetch_in_turn
from omni.datamodules.tables.files import could_be_hub_name
from omni.datamodules.tables.paths import repair_backslashes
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
    """Opens the data sets, holds out rows for validation, and keeps a run's place in the data."""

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
        self.train = train
        self.val = val
        self.prompts_per_step = prompts_per_step
        self.prompt_template = prompt_template
        self.rewards = rewards
        self.val_fraction = val_fraction
        self.max_val_prompts = max_val_prompts
        self.max_bad_fraction = max_bad_fraction
        self.shuffle = shuffle
        self.media_roots = media_roots or []
        self.allow_media_urls = allow_media_urls
        # Both have no sources until `setup`.
        self.stream = Stream([], seed=None)
        self.val_rows = SinglePass([])
        self._commits: Commits = {}

    def setup(self, stage: str) -> None:
        train = self._open_all("train") if stage == "fit" or not self.val else []
        if self.val:
            val = [source.split_off(self._val_size(len(source)))[0] for source in self._open_all("validation")]
            _warn_of_overlap(val, train)
        else:
            val, train = self.hold_out(train)
        require(val or stage == "fit", "There is nothing to validate on. Set data.val, or raise data.val_fraction.")
        self.val_rows = SinglePass(val)
        if stage == "fit":
            self.stream = Stream(train, run_seed() if self.shuffle else None)
        if self.trainer is None or self.trainer.is_global_zero:
            held_out = " (held out)" if val and not self.val else ""
            training = f"Training rows: {_describe(train)}. " if stage == "fit" else ""
            log.info("%sValidation rows%s: %s.", training, held_out, _describe(val))

    def prompts(self, split: Split = "train") -> Iterator[Prompt]:
        """The usable rows of a split, once and in order, to look at. It does not move a run's place in the data."""
        require(split in ("train", "validation"), f"The split is `train` or `validation`, not `{split}`.")
        if not self.stream.sources:
            self.setup("fit")
        sources = self.stream.sources if split == "train" else self.val_rows.sources
        prompts = (source.draw(index) for source in sources for index in range(len(source)))
        return (prompt for prompt in prompts if prompt.fault is None)

    def datasets(self, split: Split) -> dict[str, DatasetSettings]:
        """The data sets of a split by name, each with the settings that it inherits."""
        entries = (self.train if split == "train" else self.val) or {}
        if not isinstance(entries, dict):
            entries = {Path(repair_backslashes(str(entries).removeprefix("builtin:"))).stem or "data": str(entries)}
        found = {}
        for name, entry in entries.items():
            settings = entry if isinstance(entry, DatasetSettings) else DatasetSettings(str(entry))
            found[name] = replace(
                settings,
                prompt_template=settings.prompt_template or self.prompt_template,
                rewards=self.rewards if settings.rewards is None else settings.rewards,
            )
        return found

    def reward_models(self) -> list[str]:
        """The names or paths of the models that the rewards will load."""
        datasets = [*self.datasets("train").values(), *self.datasets("validation").values()]
        parts = [part for dataset in datasets for part in dataset.rewards or () if part.name == "reward_model"]
        paths = filter(None, (part.options.get("name_or_path") for part in parts))
        return sorted({str(Path(str(path)).expanduser()) for path in paths})

    def open(self, split: Split, name: str, max_bad_fraction: float | None = None) -> Source:
        """One whole data set. Without `max_bad_fraction`, no row is read yet and any number may be bad."""
        entry = self.datasets(split)[name]
        return open_source(name, entry, split, self.media_roots, self.allow_media_urls, max_bad_fraction, self._commits)

    def hold_out(self, sources: Sequence[Source]) -> tuple[list[Source], list[Source]]:
        """Divides training sets, for a run without `val`, into the rows for validation and those for training."""
        sizes = [min(round(self.val_fraction * len(source)), len(source) - 1) for source in sources]
        pairs = [source.split_off(self._val_size(size)) for source, size in zip(sources, sizes, strict=True)]
        return [held for held, _ in pairs if len(held)], [rest for _, rest in pairs]

    def train_dataloader(self) -> "Steps":
        is_mixture = len(self.stream.sources) > 1
        return Steps(self._total_steps(), lambda _: Step(self.stream, self.prompts_per_step, is_mixture))

    def val_dataloader(self) -> "Steps | list[Step]":
        starts = range(0, len(self.val_rows), _VAL_PROMPTS_PER_BATCH)

        def step(index: int) -> Step:
            batch = SinglePass(self.val_rows.sources, slice(starts[index], starts[index] + _VAL_PROMPTS_PER_BATCH))
            return Step(batch, len(batch))

        return Steps(len(starts), step) if starts else []

    def state_dict(self) -> dict[str, Any]:
        commits = {"hub_commits": dict(self._commits)} if self._commits else {}
        return {"position": self.stream.position, **commits} if self.stream.sources else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.stream.sources:  # a validation alone has no place in the training data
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
        epochs = self.trainer.max_epochs
        steps = self.trainer.max_steps
        limits = [steps] if steps >= 0 else []
        if epochs is not None and epochs >= 0:
            limits.append(epochs * per_epoch)
        require(limits, "The run has no end. Set trainer.max_steps or trainer.max_epochs.")
        return min(limits)

    def _val_size(self, available: int) -> int:
        return min(available, self.max_val_prompts or available)

    def _open_all(self, split: Split) -> list[Source]:
        datasets = self.datasets(split)
        on_hub = [name for name, settings in datasets.items() if could_be_hub_name(settings.path)]
        if on_hub and self.trainer is not None:
            fetch_in_turn(self.trainer, lambda: [self.open(split, name) for name in on_hub], self._commits)
        return [self.open(split, name, self.max_bad_fraction) for name in datasets]


class Steps:
    """A loader with a length, which Lightning does not read ahead of the weights."""

    def __init__(self, length: int, make: Callable[[int], Step]) -> None:
        self._length = length
        self._make = make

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


def _warn_of_overlap(val: Sequence[Source], train: Sequence[Source]) -> None:
    first_rows = {source.layout.where(0) for source in train}  # equal for two data sets that read the same file
    for source in val:
        if source.layout.where(0) in first_rows:
            log.warning("The validation set `%s` is also training data, so nothing is held out.", source.name)


def _describe(sources: list[Source]) -> str:
    return ", ".join(f"{len(source)} of {source.name}" for source in sources) or "none"
