"""`rollouts/`: a few groups of every step, to read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from omni.app.run import formats
from omni.app.run.previews import Previews
from omni.modules.errors import require
from omni.modules.methods.grpo import GRPO
from omni.modules.types.rollouts import Group, Rollout, Step
from omni.modules.types.samples import Sample

Credits = Mapping[Rollout, tuple[float, Sample]]  # shaped reward and sample, as `GRPO.training_step` returns them


@dataclass(frozen=True, kw_only=True)
class LogSettings:
    """How many rollouts the run folder keeps."""

    train_groups: int = 4
    """Prompts of each training step that are saved with all their rollouts."""
    val_groups: int = 32
    """Prompts of each validation set that are saved with their rollout."""
    preview_mib: float = 256
    """Room for small copies of those prompts' media, which `omni report` shows. 0 stores none."""

    def __post_init__(self) -> None:
        require(min(self.train_groups, self.val_groups) >= 0, "log.train_groups and log.val_groups must be 0 or more.")
        require(self.preview_mib >= 0, "log.preview_mib must be 0 or more.")


class RolloutLog(Callback):
    def __init__(self, run_folder: Path, settings: LogSettings) -> None:
        self.folder, self.settings = run_folder / "rollouts", settings
        self.previews = Previews(run_folder / "previews", settings.preview_mib)
        self._val_groups: dict[str, list[Group]] = {}

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Step, batch_idx: int) -> None:
        credits: Credits = (outputs or {}).get("credits", {})
        kept_first = sorted(batch.groups, key=lambda group: group.rollouts[0] not in credits)
        self._write(pl_module, "train", kept_first[: self.settings.train_groups], credits)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Step, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        for group in batch.groups:
            of_source = self._val_groups.setdefault(group.prompt.source, [])
            if len(of_source) < self.settings.val_groups:
                of_source.append(group)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write(pl_module, "val", [group for groups in self._val_groups.values() for group in groups], {})
        self._val_groups = {}

    def _write(self, module: GRPO, kind: str, groups: list[Group], credits: Credits) -> None:
        if groups and module.trainer.is_global_zero:
            self.folder.mkdir(exist_ok=True)
            records = (_record(module, group, credits, self.previews) for group in groups)
            lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            path = self.folder / f"{kind}-{module.global_step:06d}.jsonl"
            path.write_text("".join(lines), encoding="utf-8")


def _record(module: GRPO, group: Group, credits: Credits, previews: Previews) -> dict[str, Any]:
    return {
        "format_version": formats.ROLLOUTS.version,
        "step": module.global_step,
        "id": group.prompt.id,
        "source": group.prompt.source,
        "prompt": group.encoded.text,
        "prompt_tokens": len(group.encoded),
        "images": [image.name for image in group.prompt.images],
        "media": previews.describe(group.prompt),
        "answer": group.prompt.answer,
        "rollouts": [
            {**rollout_record(rollout), "policy_version": rollout.policy_version, **_credit(credits.get(rollout))}
            for rollout in group.rollouts
        ],
    }


def rollout_record(rollout: Rollout) -> dict[str, Any]:
    return {
        "text": rollout.text,
        "tokens": len(rollout.ids),
        "truncated": rollout.truncated,
        "reward": rollout.score.reward,
        "reward_parts": dict(rollout.score.parts),
        "correct": rollout.score.correct,
        "grader_error": rollout.score.error,
    }


def _credit(credit: tuple[float, Sample] | None) -> dict[str, float | None]:
    """Null where training did not use the value: in validation, in a group that was left out, or under a mask."""
    if credit is None:
        return {"shaped_reward": None, "advantage": None}
    reward, sample = credit
    return {"shaped_reward": reward, "advantage": None if sample.masked else sample.advantage}
