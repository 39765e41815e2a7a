"""The model card of an export: what it was trained from, on what and how, and what was measured."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from omni.modules.families.identity import hub_origin
from omni.modules.families.loading import model_folder
from omni.modules.methods.checkpoints import as_plain
from omni.modules.methods.export.result import TrainingResult
from omni.modules.methods.history import HEADLINE_METRICS, History
from omni.modules.settings.objective import AdvantageSettings, LossSettings, ShapingSettings

CARD = "README.md"

_METHODS = {"grpo": "GRPO (reinforcement learning)", "sft": "supervised fine-tuning"}
_ALWAYS_STATED = (("optimizer", "learning_rate"), ("rollout", "group_size"), ("rollout", "max_new_tokens"))
_STATED_IF_CHANGED = {"shaping": ShapingSettings(), "advantage": AdvantageSettings(), "loss": LossSettings()}


def model_card(result: TrainingResult, is_adapter: bool, remarks: Sequence[str]) -> str:
    """The text of `README.md`, with the hub's header. Models and data are named without their paths."""
    folder = model_folder(result.family.path)
    origin = hub_origin(folder)
    history = result.history
    has_images = result.family.image_placeholder is not None
    header = {
        "base_model": origin and origin[0],  # the hub takes only its own names here
        "base_model_relation": origin and ("adapter" if is_adapter else "finetune"),
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if has_images else "text-generation",
        "datasets": history.hub_datasets,
        "tags": [tag for tag in ("omni-grpo", history.method, result.lora.rank and "lora") if tag],
    }
    auto_class = "AutoModelForImageTextToText" if has_images else "AutoModelForCausalLM"
    sections = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False)}---",
        f"# {'A LoRA adapter for ' if is_adapter else ''}{_model_name(str(folder))}, trained with Omni",
        "\n".join(f"- **{name}:** {text}" for name, text in _facts(result, folder, is_adapter).items() if text),
        "## Results",
        _results(history, result.steps),
        "## Use",
        f'```python\nfrom transformers import {auto_class}\n\nmodel = {auto_class}.from_pretrained("THIS_MODEL")\n```',
        "THIS_MODEL is this folder, or its name on the hub.",
        *(["That needs peft, and the base model that `adapter_config.json` names.", *remarks] if is_adapter else []),
    ]
    return "\n\n".join(sections) + "\n"


def _facts(result: TrainingResult, folder: Path, is_adapter: bool) -> dict[str, str]:
    history = result.history
    lora = result.lora
    origin = hub_origin(folder)
    base = _model_name(str(folder))
    source = _model_name(result.source)
    steps = ", ".join(map(str, result.steps))
    method = _METHODS.get(history.method, "not recorded")
    trained = f"LoRA adapters of rank {lora.rank} and alpha {lora.alpha:g}" if lora.rank else "whole weights"
    return {
        "Base model": f"`{base}` at commit `{origin[1]}`" if origin else f"`{base}`, a local model",
        "Began from": "" if source == base else f"`{source}`",
        "Method": f"{method}, on {trained}{', which are merged here' if lora.rank and not is_adapter else ''}",
        "Steps": steps if len(result.steps) == 1 else f"the mean of the weights at {steps}",
        "Data": _listed(history.datasets) or "not recorded",
        "Data on the hub": _listed(history.hub_datasets),
        "Rewards": _listed(history.rewards),
        "Settings": _listed(f"{key}: {value}" for key, value in _settings(result).items()),
    }


def _settings(result: TrainingResult) -> dict[str, Any]:
    """Those that define the method, and those that a user of the model must repeat. None of them holds a path."""
    arguments = (
        result.arguments if result.history.method == "grpo" else {"optimizer": result.arguments.get("optimizer")}
    )
    stated = {f"{group}.{key}": (arguments.get(group) or {}).get(key) for group, key in _ALWAYS_STATED}
    for group, default in _STATED_IF_CHANGED.items():
        defaults = as_plain(default)
        given = arguments.get(group) or {}
        stated |= {f"{group}.{key}": value for key, value in given.items() if value != defaults.get(key)}
    stated["lora.dropout"] = result.lora.dropout or None
    stated["policy.chat_template_kwargs"] = result.family.settings.chat_template_kwargs or None
    return {key: value for key, value in stated.items() if value is not None}


def _results(history: History, steps: Sequence[int]) -> str:
    """The held-out figures before training and at the exported steps. Those of other steps are not this model's."""
    rows = {"Before training": history.validation_at(0)}
    rows |= {f"After step {step}": history.validation_at(step) for step in steps if step}
    measured = {label: row for label, row in rows.items() if row and row["metrics"]}
    if not measured:
        return "Nothing was measured on held-out data, neither before training nor for these weights."
    names = [name for name in HEADLINE_METRICS if any(name in row["metrics"] for row in measured.values())]
    table = [["", "Validation data", "Prompts", *map(str.capitalize, names)], ["---"] * (3 + len(names))]
    table += [[label, *_cells(row, names)] for label, row in measured.items()]
    notes = [f"Nothing was measured {label.lower()}." for label in rows if label not in measured]
    if len(steps) > 1:
        notes.append("The mean of these weights was not measured.")
    return "\n\n".join(filter(None, ["\n".join(f"| {' | '.join(row)} |" for row in table), " ".join(notes)]))


def _cells(validation: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    metrics = validation["metrics"]
    data = _listed(validation.get("data", ())) or "not recorded"
    figures = [f"{metrics[name]:.3f}" if name in metrics else "" for name in names]
    return [data, str(validation.get("prompts", "not recorded")), *figures]


def _model_name(name: str) -> str:
    path = Path(name).expanduser()
    if origin := hub_origin(path):
        return origin[0]
    return path.absolute().name if path.is_absolute() or path.exists() else name


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
