"""The flags of `omni export` and `omni average`. They are read without torch, so help and mistakes come at once."""

import argparse
from pathlib import Path

import yaml

from omni.app.run.records import Record


def export_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("omni export", allow_abbrev=False)
    parser.add_argument("--step", dest="steps", type=int, nargs=1, default=[], metavar="N", help="Default: latest.")
    parser.add_argument("--adapter", action="store_true", help="Write only a LoRA run's adapter, as a peft folder.")
    _add_shared_flags(parser)
    return parser


def average_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("omni average", allow_abbrev=False)
    parser.add_argument("--steps", type=step_numbers, required=True, metavar="N,N,...", help="The steps to average.")
    parser.add_argument("--adapter", action="store_true", help=argparse.SUPPRESS)  # so that its refusal says why
    _add_shared_flags(parser)
    return parser


def _add_shared_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=Path,
        metavar="RUN",
        help="A run folder, a Trainer's lightning_logs/version_N, or a .ckpt of either.",
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="The Hugging Face folder to write.")
    parser.add_argument("--float32", action="store_true", help="Write float32 instead of the source's dtypes.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an earlier export at OUT.")
    parser.add_argument(
        "--model.name_or_path",
        dest="source",
        metavar="NAME",
        help="The run's base model, if it has moved.",
    )
    for group, example in (("policy", "trust_remote_code: true"), ("lora", "rank: 16")):
        explanation = f"Settings that the checkpoint lacks, such as '{{{example}}}'."
        parser.add_argument(f"--model.{group}", dest=group, type=_mapping, metavar="YAML", help=explanation)


def step_numbers(text: str) -> list[int]:
    """Read the value of a flag such as `--steps 10,20`."""
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write step numbers with commas between them, not {text!r}") from None


def _mapping(text: str) -> Record:
    try:
        return dict(yaml.safe_load(text))
    except (yaml.YAMLError, TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"write '{{name: value, ...}}', not {text!r}") from None
