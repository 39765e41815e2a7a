"""Finds what a run has held out, so that every command that follows it validates on those rows and no others."""

from pathlib import Path

from omni.app.options.options import Options
from omni.app.run.folder import RunFolder
from omni.app.run.records import Record, read_config
from omni.datamodules import PromptDataModule
from omni.modules.common.export_record import export_record
from omni.modules.sharding.store import StoredCheckpoint

_SPLIT_OPTIONS = ("val", "val_fraction", "max_val_prompts")


def of_checkpoint(checkpoint: Path) -> Record | None:
    """The state for `PromptDataModule.follow`."""
    state = StoredCheckpoint(checkpoint).outline.get(PromptDataModule.__name__)
    if not state or "held_out" in state:
        return state or None
    return {**state, "options": _options_of_first_release(checkpoint.absolute().parent.parent)}


def of_run(folder: RunFolder) -> Record | None:
    """That of the latest checkpoint: the rows that a run holds out only ever get fewer."""
    step = folder.latest_whole_step(warn=False)
    return None if step is None else of_checkpoint(folder.checkpoints()[step])


def for_export(checkpoint: Path) -> Record:
    """What an export keeps of it: hashes, and the names of the data sets, but no paths."""
    state = of_checkpoint(checkpoint) or {}
    options = {key: bool(value) if key == "val" else value for key, value in state.get("options", {}).items()}
    return {key: state[key] for key in ("held_out", "fingerprints")} if "held_out" in state else {"options": options}


def of_export(model: str) -> Record | None:
    """None for a model that Omni has not exported."""
    record = export_record(Path(model).expanduser())
    return None if record is None else record.get("data", {})


def of_options(options: Options) -> Record | None:
    """For a model without a checkpoint: that of the run whose folder the options name, or else the model's own."""
    return of_run(options.folder) or of_export(options.model.name_or_path)


def for_new_run(model: str) -> Record | None:
    """What a new run takes over from the export that it starts from, such as that of its supervised stage."""
    state = of_export(model) or {}
    return {"held_out": state["held_out"], "is_of_another_run": True} if "held_out" in state else None


def _options_of_first_release(folder: Path) -> Record:
    """From the last configuration that it wrote. A later Omni may have started the run since, with other values."""
    backups = reversed(RunFolder(folder).earlier_config_files())
    for path in (path for path in (folder / "config.yaml", *backups) if path.is_file()):
        if "system_prompt" not in (data := read_config(path).get("data") or {}):
            return {key: data[key] for key in _SPLIT_OPTIONS if key in data}
    return {}
