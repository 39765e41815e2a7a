"""All of an export but its weights and its card: the configuration, the tokenizer, the processor and so on."""

import json
import shutil
from pathlib import Path
from typing import Any

from omni.modules.common.export_record import EXPORT_RECORD
from omni.modules.common.files import write_whole, writing
from omni.modules.families.family import Family
from omni.modules.families.loading import model_folder
from omni.modules.families.text.chat import as_ids
from omni.modules.methods.export.card import CARD

WEIGHTS_INDEX = "model.safetensors.index.json"

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".onnx", ".gguf", ".h5", ".msgpack")


def write_side_files(family: Family, folder: Path) -> None:
    """Copy those of the base model, with what the run has changed in how the model is prompted and stopped."""
    for file in model_folder(family.path).iterdir():
        is_replaced = file.name.lower() in (CARD.lower(), EXPORT_RECORD)
        is_weights = file.suffix in _WEIGHTS and file.name not in family.side_files
        if file.is_file() and not is_weights and not file.name.startswith(".") and not is_replaced:
            with writing(folder / file.name) as copy:
                shutil.copyfile(file, copy)
    family.save_settings(folder)
    _declare_stops(folder / "generation_config.json", family)


def undeclared_stop_ids(family: Family) -> list[int]:
    """The tokens that the run has added to those at which the base model's own settings stop."""
    added = {*as_ids(family.turn_end_id), *family.added_stop_ids}
    return sorted(added - set(as_ids(family.generation_config().eos_token_id)))


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps(content, indent=2) + "\n")


def _declare_stops(file: Path, family: Family) -> None:
    """Make whoever generates from the export stop where the rollouts did."""
    if not undeclared_stop_ids(family):
        return
    fields = read_json(file) if file.exists() else family.generation_config().to_diff_dict()
    fields.pop("_from_model_config", None)  # with it, transformers may go back to the values of config.json
    write_json(file, fields | {"eos_token_id": family.stop_ids})
