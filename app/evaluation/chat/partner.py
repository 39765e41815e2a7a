"""Who replies in a chat: the model that the user's word names, and how its run asked it."""

import argparse
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from omni.app.evaluation.chat.tools import RunTools
from omni.app.export.source import find_saved, run_of
from omni.app.options.stored_runs import base_model_of
from omni.app.run.folder import RunFolder
from omni.app.run.origin import as_seen_from_here
from omni.app.run.records import Record
from omni.datamodules.layouts.clevr import Clevr
from omni.datamodules.layouts.geometry3k import Geometry3k
from omni.modules.common.export_record import EXPORT_RECORD, export_record
from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.family import Family
from omni.modules.families.identity import BASE_MODEL, Identity, at_stored_commit, check_same_model, identify
from omni.modules.families.loading import load_family, read_family
from omni.modules.methods.checkpoints import as_settings, warn_of_failure
from omni.modules.methods.generation import Framing
from omni.modules.methods.history import History
from omni.modules.methods.standalone import best_device, load_for_replies
from omni.modules.policy.policy import Policy
from omni.modules.settings.lora import LoRASettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.sharding.store import StoredCheckpoint

log = logging.getLogger(__name__)

# These serve training alone, and would slow a reply or need a compiler.
_WITHOUT_TRAINING: dict[str, Any] = {"activation_checkpointing": False, "compile": False}


@dataclass(frozen=True)
class Partner:
    """A model with its run's settings, before anything is loaded. One that is no run has the defaults."""

    title: str
    name_or_path: str
    policy: PolicySettings = field(default_factory=PolicySettings)
    lora: LoRASettings = field(default_factory=LoRASettings)
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    framing: Framing = field(default_factory=Framing)
    checkpoint: StoredCheckpoint | None = None
    base_model: Identity | None = None  # of its run
    tools: RunTools = field(default_factory=RunTools)
    fits_context: bool = False  # whether to lower the context length to what the model knows

    def load_family(self) -> Family:
        settings = self.policy
        if self.fits_context:
            config = read_family(self.name_or_path, replace(settings, context_length=2)).config.get_text_config()
            known = getattr(config, "max_position_embeddings", None) or settings.context_length
            settings = replace(settings, context_length=min(settings.context_length, known))
        try:
            return load_family(self.name_or_path, settings)
        except OmniError as error:
            if self.checkpoint is None or Path(self.name_or_path).expanduser().exists():
                raise
            remedy = "If the model from which the run began has moved, give its place as --model.name_or_path."
            raise OmniError(f"{error}\n{remedy}") from error

    def load_policy(self, family: Family, device: torch.device) -> Policy:
        policy = load_for_replies(family, self.lora, device, self.checkpoint)
        if self.base_model:  # only now are the weights of a hub's model on this machine
            check_same_model(self.base_model, identify(self.name_or_path, family.path))
        return policy


def find_partner(flags: argparse.Namespace) -> Partner:
    """What the first argument names, with the changes that the flags ask for."""
    path = Path(flags.model).expanduser()
    is_model = any((path / name).exists() for name in ("config.json", "adapter_config.json"))
    if path.exists() and not is_model:
        partner = _trained(path, flags)
    else:
        require(flags.step is None, f"--step needs a run folder, which {flags.model} is not.")
        require(flags.base is None, f"--model.name_or_path is for a run's base model, and {flags.model} is no run.")
        partner = _exported(path, flags)
    trusts = flags.trust_remote_code and flags.trust_remote_code == "true"
    policy = _given(chat_template=flags.chat_template, context_length=flags.context_length, trust_remote_code=trusts)
    policy |= _given(tool_format=flags.tool_format)
    framing = _given(system_prompt=flags.system, prompt_template=flags.prompt_template)
    return replace(
        partner,
        policy=replace(partner.policy, **policy | _WITHOUT_TRAINING),
        framing=partner.framing._replace(**framing),
        tools=partner.tools.with_flags(flags.tools),
    )


def find_device(name: str | None) -> torch.device:
    try:
        return best_device() if name is None else torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # as torch was built
        raise OmniError(f"--device {name} cannot be used ({first_line(error)[:150]}). Try cpu or cuda:0.") from error


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _exported(path: Path, flags: argparse.Namespace) -> Partner:
    """A model by its name or folder. An export's record tells how it was asked."""
    record = export_record(path) or {}
    stop = [text.replace(r"\n", r"\\n") for text in record.get("stop", ())]  # as a user would type them
    return Partner(
        flags.model,
        flags.model,
        rollout=RolloutSettings(stop=stop),
        framing=as_settings(Framing, record.get("framing", {}), path / EXPORT_RECORD),
        fits_context=flags.context_length is None,
    )


def _trained(path: Path, flags: argparse.Namespace) -> Partner:
    """A run of `omni fit`, or what a stock Trainer has saved."""
    run = run_of(path)
    checkpoint = None
    history = History()
    title = f"{flags.model} at step 0"
    if run and flags.step == 0:
        model = as_seen_from_here(run, run.read_whole_config())["model"]
        base_model = base_model_of(run)
    else:
        saved = find_saved(path, flags.step or None)
        model = saved.model
        stored = StoredCheckpoint(saved.checkpoint)
        history = History.of_checkpoint(stored.outline)
        base_model = stored.outline.get(BASE_MODEL)
        if flags.step != 0:
            checkpoint = stored
            title = f"{flags.model if run else saved.checkpoint} at step {history.steps}"
            warn_of_failure(stored.outline)
    name = flags.base or model.get("name_or_path")
    require(name, f"{path} is of the first release, which did not store its model's name. Add --model.name_or_path.")
    where = run.config_file if run else path
    return Partner(
        title,
        at_stored_commit(str(name), base_model),
        as_settings(PolicySettings, model["policy"], where),
        as_settings(LoRASettings, model["lora"], where),
        as_settings(RolloutSettings, model.get("rollout") or {}, where),
        _framing(run.read_config()["data"], run) if run else Framing(**history.stage_of(history.steps).framing),
        checkpoint,
        base_model,
        RunTools.of_data(as_seen_from_here(run, run.read_config(), warn=False)["data"]) if run else RunTools(),
    )


def _framing(data: Record, folder: RunFolder) -> Framing:
    """That of the run's first data set. The data itself is not opened."""
    entries = data["train"] if isinstance(data["train"], dict) else {"": data["train"]}
    framings = {}
    for name, entry in entries.items():
        own = entry if isinstance(entry, dict) else {}
        system = data.get("system_prompt") if own.get("system_prompt") is None else own["system_prompt"]
        template = own.get("prompt_template") or data.get("prompt_template") or _layouts_template(name, folder)
        framings[name] = Framing(system, template)
    first = next(iter(framings))
    if len(set(framings.values())) > 1:
        log.info("The run's data sets differ in their prompts. These are those of `%s`.", first)
    return framings[first]


def _layouts_template(source: str, folder: RunFolder) -> str | None:
    """The configuration does not hold a layout's own prompt template, but the prompts that the run has logged do."""
    steps = [(kind, step) for kind in ("train", "val") for step in list(folder.rollout_files(kind))[:1]]
    records = (record for kind, step in steps for record in folder.read_rollouts(kind, step))
    prompts = [str(record.get("prompt")) for record in records if source in ("", record.get("source"))]
    for layout in (Clevr, Geometry3k):
        pieces = [piece.strip() for piece in layout.prompt_template.split("{question}")]
        if prompts and all(piece in prompt for piece in pieces for prompt in prompts):
            return layout.prompt_template
    return None
