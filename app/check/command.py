"""`omni check`: reads every row as a run would, and lists the faults that it finds."""

import argparse
import sys
from collections.abc import Iterator, Sequence

from lightning.fabric.utilities.data import suggested_max_num_workers
from lightning.pytorch.utilities import rank_zero_only
from tqdm import tqdm

from omni.app.check import caches, engine
from omni.app.check.answers import AnswerCheck
from omni.app.check.findings import Findings, Kind
from omni.app.check.rows import RowChecker, check_rows
from omni.app.check.survey import Survey, counted
from omni.datamodules import PromptDataModule
from omni.datamodules.datamodule import Split
from omni.datamodules.sources import Source
from omni.modules.encoding.measuring import MeasuringEncoder
from omni.modules.errors import OmniError, require
from omni.modules.families.loading import load_family
from omni.modules.methods.base import PolicyModule
from omni.modules.methods.grpo import GRPO


def main(arguments: Sequence[str]) -> None:
    options, rest = _parser().parse_known_args(arguments)
    require(min(options.workers, options.show) >= 1, "--workers and --show must be at least 1.")
    module, data = caches.read_recipe(rest)
    require(isinstance(module, GRPO) or not options.engine, "method sft uses no engine. Leave out --engine.")
    findings = Findings(options.show)
    is_first_rank = getattr(rank_zero_only, "rank", 0) == 0  # with --engine, every rank runs this command
    try:
        if is_first_rank:
            _check_data(module, data, findings, options.workers)
        if options.engine:
            _check_engine(rest, findings)
    finally:  # what was found before a failure is worth as much
        for line in findings.lines():
            print(line, flush=True)
    errors = findings.count(errors=True)
    warnings = findings.count(errors=False)
    require(not errors, f"The check found {counted(errors, 'error')} and {counted(warnings, 'warning')}.")
    if is_first_rank:
        print(f"\nNo errors, {counted(warnings, 'warning')}.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "omni check",
        usage="omni check --config RECIPE.yaml [--KEY VALUE ...] [--engine] [--workers N] [--show N]",
        description="Read every row and media file as `omni fit` with these options would, without loading weights.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--engine",
        action="store_true",
        help="Also load the model, generate, and compare the log-probs of engine decode, engine prefill and trainer.",
    )
    cores = min(suggested_max_num_workers(1) + 1, 16)  # Lightning's figure leaves one core out
    parser.add_argument("--workers", type=int, default=cores, metavar="N", help=f"Processes that read rows ({cores}).")
    parser.add_argument("--show", type=int, default=20, metavar="N", help="Findings to list of each sort (20).")
    return parser


def _check_data(module: PolicyModule, data: PromptDataModule, findings: Findings, workers: int) -> None:
    train, val = (list(_sources(data, split, findings)) for split in caches.SPLITS)
    if not data.val:
        val, train = data.hold_out(train)
    for path in data.reward_models() if isinstance(module, GRPO) else ():
        caches.check_weights(path, findings)
    try:
        family = load_family(module.name_or_path, module.policy_settings)
    except (OmniError, OSError) as error:
        findings.add(Kind.UNAVAILABLE, "the model, without which no row was read", f"{error}")
        return
    caches.check_weights(family.path, findings)
    context = module.policy_settings.context_length
    new_tokens = module.rollout_settings.max_new_tokens if isinstance(module, GRPO) else 1
    checker = RowChecker(MeasuringEncoder(family, context, new_tokens), not isinstance(module, GRPO))
    survey = Survey(findings, context, new_tokens, Kind.OVERLAP if data.val else Kind.HELD_OUT_TWICE)
    total = sum(map(len, [*val, *train]))
    pause = 0.1 if sys.stderr.isatty() else 30  # seconds between redraws: a log file keeps each
    with tqdm(total=total, desc="Checking", unit=" rows", mininterval=pause, maxinterval=30, leave=False) as bar:
        for source, split in [*((source, "validation") for source in val), *((source, "train") for source in train)]:
            answers = AnswerCheck(findings)
            for row in check_rows(checker, source, workers):
                survey.add(row, f"{source.name} ({split})", is_training=split == "train")
                answers.check(row)
                bar.update()
    print(*survey.lines(), sep="\n", flush=True)


def _sources(data: PromptDataModule, split: Split, findings: Findings) -> Iterator[Source]:
    for name in data.datasets(split):
        try:
            yield data.open(split, name)
        except OmniError as error:
            findings.add(Kind.UNAVAILABLE, f"{name} ({split})", str(error))


def _check_engine(arguments: Sequence[str], findings: Findings) -> None:
    checked = engine.EngineCheck(arguments)
    if not checked.trainer.is_global_zero:
        return
    print("\nDifferences of log-probs:")
    for name, comparison in checked.comparisons.items():
        print(f"  {name:<18} {comparison}")
    if fault := engine.fault(checked.comparisons):
        findings.add(Kind.ENGINE, "model.engine", fault)
