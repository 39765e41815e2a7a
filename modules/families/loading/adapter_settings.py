"""What the tokenizer and the processor in an adapter's folder mean for the family of its base model."""

import json
import logging

from omni.modules.families.family import Family
from omni.modules.families.loading.peft_folder import PeftFolder
from omni.modules.families.text.chat import as_ids
from omni.modules.settings.saved_files import saved_eos_token, saved_fields

log = logging.getLogger(__name__)


def take_stop_tokens(adapter: PeftFolder, family: Family) -> None:
    """Make responses end where the adapter has learnt to end them."""
    token = saved_eos_token(adapter.folder)
    is_special = token in family.tokenizer.get_added_vocab()
    ids = as_ids(saved_fields(adapter.folder / "generation_config.json").get("eos_token_id"))
    family.use_stop_tokens(token if token and is_special else family.tokenizer.eos_token, ids)


def warn_of_unused_settings(adapter: PeftFolder, family: Family) -> None:
    """Say where the adapter was saved with settings that the run does not have, unless the user has chosen those."""
    token = saved_eos_token(adapter.folder)
    if token and token != family.tokenizer.eos_token:
        log.warning(
            "The tokenizer of %s ends a sequence with %r, which is no special token of its base model and is not used. "
            "To end responses there, give it as model.rollout.stop.",
            adapter.name,
            token,
        )
    chosen = family.settings.processor_kwargs
    unused = {name: value for name, value in family.processor_differences(adapter.folder).items() if name not in chosen}
    if unused:
        log.warning(
            "%s was saved with another processor than its base model has, and the base model's is used. To give the "
            "adapter its images as in its training, set model.policy.processor_kwargs to %s",
            adapter.name,
            json.dumps(chosen | unused),
        )
