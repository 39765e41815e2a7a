"""Writes an export: its weights, its side files, its card and its record."""

import logging
from pathlib import Path

from omni.modules.common.export_record import EXPORT_FORMAT, EXPORT_RECORD
from omni.modules.common.files import write_whole
from omni.modules.families.loading import model_folder
from omni.modules.methods.checkpoints import as_plain
from omni.modules.methods.export.adapter import AdapterOnly
from omni.modules.methods.export.card import CARD, model_card
from omni.modules.methods.export.result import TrainingResult
from omni.modules.methods.export.side_files import undeclared_stop_ids, write_json, write_side_files
from omni.modules.methods.export.target import check_not_the_source, check_same_kind, exporting, list_files
from omni.modules.methods.export.whole_model import WholeModel

log = logging.getLogger(__name__)


def write_export(
    result: TrainingResult, out: Path, adapter: bool, float32: bool, only_over_its_like: bool = False
) -> None:
    """Write a Hugging Face folder, or with `adapter` a peft folder. The caller has done `check_target`."""
    base = model_folder(result.family.path)
    sources = [Path(name).expanduser() for name in (result.source, *result.protected)]
    check_not_the_source(out, [base, *sources, *(file.resolve().parent for file in base.glob("*.safetensors"))])
    if only_over_its_like:
        check_same_kind(out, adapter, result.source, result.fingerprint)
    stage = result.history.stage_of(result.history.steps)
    weights = AdapterOnly(result) if adapter else WholeModel(result, float32)
    remarks = weights.remarks()
    for remark in remarks:
        log.warning(remark)
    with exporting(out, base / CARD) as folder:
        write_side_files(result.family, folder)
        weights.write(folder)
        write_whole(folder / CARD, model_card(result, adapter, remarks, bool(undeclared_stop_ids(result.family))))
        record = {
            "format_version": EXPORT_FORMAT,
            "source": result.source,
            "base_fingerprint": result.fingerprint,
            "framing": stage.framing,
            "stop": stage.sampling.get("stop", []),
            "steps": result.steps,
            "data": result.held_out,
            # A run that starts from the adapter takes its processor from the base model, and needs these again.
            **({"processor_kwargs": result.family.settings.processor_kwargs} if adapter else {}),
            "files": list_files(folder),
        }
        write_json(folder / EXPORT_RECORD, as_plain(record))
