"""The models behind teachers: another one, which is parked between its passes, or the policy itself."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.distributed.parking import Parking
from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.encoder import Encoder
from omni.modules.families.family import Family
from omni.modules.families.loading import model_folder, starting_adapter
from omni.modules.policy.policy import Policy
from omni.modules.settings.lora import LoRASettings
from omni.modules.settings.rollout import GuardSettings
from omni.modules.training.guards import Guard
from omni.modules.training.startup.choice import Warn, drop_faulty_kernels
from omni.modules.training.startup.paths import check_against_own_forward
from omni.modules.training.startup.splitting import compare_split_pass
from omni.modules.training.teachers.heads import TeacherHead
from omni.modules.training.teachers.vocabulary import Vocabulary

_NOT_OF_THE_TOWERS = ("text_config", "llm_config", "dtype", "torch_dtype", "_name_or_path", "transformers_version")


class TeacherModel:
    """A model that scores rollouts. As it stands, it is the policy itself; `OtherModel` is any other.

    Args:
        encoder: Of the model that scores. The policy's own has the features of the rollouts at hand.
        student: The policy, whose tokens it scores.
        temperature: Of the teacher's distribution.
        without_adapters: Whether the policy scores with its adapters off.
    """

    guard: Guard | None = None  # which compares its shared prompts with the plain path, if the policy's does not

    def __init__(self, encoder: Encoder, student: Policy, temperature: float, without_adapters: bool = False) -> None:
        self.policy = encoder.policy
        self.encoder = encoder
        self.vocabulary = Vocabulary.between(student, self.policy)
        self._temperature = temperature
        self._without_adapters = without_adapters

    @contextmanager
    def present(self) -> Iterator[None]:
        """Within this block it can encode and score."""
        adapters = self.policy.adapters
        with adapters.switched_off() if adapters and self._without_adapters else nullcontext():
            yield

    def head(self) -> TeacherHead:
        """As it is now. It is asked for while the model is `present`."""
        return TeacherHead.of(self.policy, self.vocabulary, self._temperature)


class OtherModel(TeacherModel):
    """A frozen model, which has its own processor, towers and chat template.

    Args:
        model: As the strategy has loaded it.
        student: The encoder of the policy's rollouts.
        temperature: Of the teacher's distribution.
        parks: Whether its weights leave the device between its passes.
        ranks: All make it at the same time.
        warn: Gets what the start-up comparisons find.
    """

    def __init__(
        self, model: Policy, student: Encoder, temperature: float, parks: bool, ranks: Ranks, warn: Warn
    ) -> None:
        def warn_of_teacher(message: str) -> None:
            warn(f"In the teacher {model.family.path}: {message}")

        if starting_adapter(model.family):
            model.add_adapters(LoRASettings())
        model.requires_grad_(False)
        model.team = student.policy.team
        drop_faulty_kernels([model], False, ranks, warn_of_teacher)
        with outer_weights_gathered(model):
            check_against_own_forward(model)
        compare_split_pass(model, ranks, trains=False)
        super().__init__(
            Encoder(model, model.settings.context_length, student.max_new_tokens), student.policy, temperature
        )
        self.guard = Guard(GuardSettings(), warn_of_teacher)
        if sees_images_alike(model, student.policy):
            self.encoder.borrow_images(student)
        self._head = super().head()
        self._weights = list(model.parameters()) if parks else []
        self._parking = Parking(model.device, [model])
        self._parking.park(self._weights)

    @contextmanager
    def present(self) -> Iterator[None]:
        self._parking.bring(self._weights)
        yield
        self._parking.park(self._weights)

    def head(self) -> TeacherHead:
        return self._head


def sees_images_alike(teacher: Policy, policy: Policy) -> bool:
    """Whether both would make the same features of any image: with equal processors, towers and projectors."""
    names = policy.frozen_tower_names
    if not names or policy.trains_towers or teacher.frozen_tower_names != names:
        return False
    if type(teacher.family) is not type(policy.family) or _media_config(teacher.family) != _media_config(policy.family):
        return False
    folder = model_folder(policy.family.path)
    if teacher.family.processor_differences(folder) != policy.family.processor_differences(folder):
        return False
    pairs = ((teacher.model.get_parameter(name), policy.model.get_parameter(name)) for name in names)
    return all(torch.equal(theirs, ours) for theirs, ours in pairs)


def _media_config(family: Family) -> dict[str, Any]:
    def relevant(fields: dict[str, Any]) -> dict[str, Any]:
        kept = ((name, value) for name, value in fields.items() if name not in _NOT_OF_THE_TOWERS)
        return {name: relevant(value) if isinstance(value, dict) else value for name, value in kept}

    return relevant(family.config.to_dict())
