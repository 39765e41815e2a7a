"""From a command's arguments to its `Options`: parse, check, and settle what the user has left open."""

from collections.abc import Sequence
from pathlib import Path

from jsonargparse import Namespace
from lightning.pytorch import seed_everything

from omni.app.options.automatic import precision, teams
from omni.app.options.automatic.default_folder import DefaultFolder
from omni.app.options.flags import Parser, TrainerCommand
from omni.app.options.groups.model import ModelOptions
from omni.app.options.options import Options, TrainerOptions
from omni.app.options.reading import read_options
from omni.app.options.stored_runs import model_to_load
from omni.app.options.strategies import strategy_name
from omni.app.run.folder import RunFolder
from omni.app.run.records import Record, flatten
from omni.datamodules import PromptDataModule
from omni.modules.sharding.store import StoredCheckpoint


def parse_options(
    arguments: Sequence[str],
    command: TrainerCommand | None = None,
    *,
    base: Sequence[Record] = (),
    overrides: Record | None = None,
) -> Options:
    """Read the options of `omni fit`, seed the process, and raise an `OmniError` for any mistake in them.

    Args:
        arguments: Recipes and flags, without the command's name.
        command: What the trainer will do. None is for a command that only looks at the options.
        base: Configurations that lie under the arguments, in this order. The first must name a model.
        overrides: A configuration that lies over them.
    """
    config, parser, arguments, recipes = read_options(arguments, command, base, overrides)
    if (seed := config.seed_everything) is not False:  # a random one is drawn here
        config.seed_everything = seed_everything(None if seed is True else seed, workers=True)
    checkpoint = Path(config.ckpt_path) if config.get("ckpt_path") else None
    if checkpoint:
        StoredCheckpoint(checkpoint)  # which refuses what is none

    related: list[Path] = []
    if config.trainer.default_root_dir is None:
        config.trainer.default_root_dir, related = _default_folder(parser, config, arguments, recipes)
    folder = RunFolder(Path(config.trainer.default_root_dir).expanduser())
    config[teams.OPTION] = teams.team_size(config, arguments, [*base, overrides or {}])
    config_text = job_config_text = parser.text(config)
    if config.trainer.precision == precision.AUTO:
        config.trainer.precision = _continued_precision(config, folder) or _default_precision(config)
        config_text = parser.text(config)

    built = parser.build(config)
    built.model.name_or_path = model_to_load(config.model.name_or_path, folder, checkpoint)
    options = Options(
        method=config.method,
        model=ModelOptions(**built.model),
        data=PromptDataModule(**vars(built.data)),
        trainer=_trainer_options(config.trainer, built.trainer),
        checkpoint=built.checkpoint,
        log=built.log,
        hardware=built.hardware,
        ckpt_path=checkpoint,
        verbose=config.get("verbose", True),
        folder=folder,
        related_folders=[RunFolder(path) for path in related],
        config_text=config_text,
        job_config_text=job_config_text,
    )
    options.data.runs_tools = options.generates
    if options.generates:
        options.data.teacher = options.model.teacher
        options.data.check_carry_over(options.model.rollout.carry_over)
    options.build_module()  # which checks the groups against each other
    if command != "validate":  # which may be given other data than the run had
        options.data.check_training()
    return options


def _default_folder(
    parser: Parser, config: Namespace, arguments: Sequence[str], recipes: Sequence[Path]
) -> tuple[str, list[Path]]:
    """The folder for a run that names none, and all folders of the same recipes."""
    defaults = flatten(parser.text(parser.get_defaults()))
    chooser = DefaultFolder(arguments, recipes, defaults, lambda path: flatten(parser.text(parser.parse_path(path))))
    return str(chooser.choose(flatten(parser.text(config)), lambda: _default_precision(config))), chooser.relatives()


def _default_precision(config: Namespace) -> str:
    return precision.default_precision(config.trainer.accelerator, config.hardware.gpus > 0)


def _continued_precision(config: Namespace, folder: RunFolder) -> str | None:
    """The precision of the run whose checkpoint will be loaded, if there is one."""
    if checkpoint := config.get("ckpt_path"):
        parent = Path(checkpoint).absolute().parent
        folder = RunFolder(parent.parent)
        return precision.stored_precision(folder) if parent == folder.checkpoints_folder else None
    return precision.stored_precision(folder) if folder.checkpoints() else None


def _trainer_options(given: Namespace, built: Namespace) -> TrainerOptions:
    return TrainerOptions(
        accelerator=built.accelerator,
        devices=built.devices,
        num_nodes=built.num_nodes,
        max_steps=built.max_steps,
        precision=precision.canonical(built.precision),
        strategy=strategy_name(given.strategy),
        arguments=dict(built),
    )
