"""From the options to the teachers of a run: first their configs and tokenizers, and later their weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.encoder import Encoder
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.loading import starting_adapter
from omni.modules.policy.policy import Policy
from omni.modules.settings.teacher import SELF_BASE, Teacher, TeacherSettings
from omni.modules.training.startup.choice import Warn, prepare_recurrent_kernels
from omni.modules.training.teachers.families import teacher_family, warn_of_other_thinking
from omni.modules.training.teachers.models import OtherModel, TeacherModel
from omni.modules.training.teachers.scoring import Teachers


@dataclass(frozen=True)
class CheckedTeachers:
    """Teachers that suit the policy, without their weights. `omni plan` and `omni check` need no more."""

    settings: TeacherSettings
    families: dict[str, Family]  # of the other models, each once, by `model_key`

    @classmethod
    def of(cls, settings: TeacherSettings, policy: Family, has_adapters: bool, warn: Warn) -> "CheckedTeachers":
        """Refuses a teacher that cannot score this policy."""
        families: dict[str, Family] = {}
        for teacher in settings.teachers:
            require(
                teacher.name_or_path != SELF_BASE or has_adapters,
                f"The teacher `{SELF_BASE}` is the policy with its adapters off, but it has none. Set model.lora.rank, "
                "or give the initial model's name as model.teacher.name_or_path.",
            )
            has_a_purpose = settings.sets_apart(teacher) or starting_adapter(policy) or settings.trains_on_rewards
            require(
                teacher.name_or_path != SELF_BASE or has_a_purpose,
                f"The teacher `{SELF_BASE}` equals a policy whose adapters are new, so it has nothing to teach. Set "
                "model.teacher.context, or give a trained adapter as model.name_or_path.",
            )
            if teacher.is_self:  # the policy's own template differs only if the user has asked for that
                continue
            key = model_key(teacher)
            if key not in families:
                families[key] = teacher_family(teacher, policy)
            warn_of_other_thinking(teacher, families[key], policy, warn)
        return cls(settings, families)

    @torch.inference_mode(False)  # as in a validation, whose tensors could not be parked
    def load(
        self,
        encoder: Encoder,
        load: Callable[[Family], Policy],
        temperature: float,
        parks: bool,
        ranks: Ranks,
        warn: Warn,
    ) -> Teachers:
        """One model after another, so that each is parked before the next comes. All ranks must call this.

        Args:
            encoder: That of the policy's rollouts.
            load: The strategy's way to load a frozen model.
            temperature: That of the rollouts.
            parks: Whether a teacher's weights leave the device between its passes.
            ranks: Those of the run.
            warn: Logs a warning once.
        """
        temperature = self.settings.temperature or temperature
        models: dict[str, TeacherModel] = {}
        for teacher in self.settings.teachers:
            key = model_key(teacher)
            if teacher.is_self and key not in models:
                without_adapters = teacher.name_or_path == SELF_BASE
                models[key] = TeacherModel(encoder, encoder.policy, temperature, without_adapters)
            elif key not in models:
                policy = encoder.policy
                prepare_recurrent_kernels(self.families[key], policy.device, policy.compute_dtype, warn, policy.team)
                models[key] = OtherModel(load(self.families[key]), encoder, temperature, parks, ranks, warn)
        return Teachers(self.settings, [models[model_key(teacher)] for teacher in self.settings.teachers], ranks, warn)


def model_key(teacher: Teacher) -> str:
    """The same for teachers that one model can serve, though their contexts differ."""
    return repr((teacher.name_or_path, teacher.model_options))
