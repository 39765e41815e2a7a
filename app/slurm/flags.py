"""The flags of `omni slurm`. They are read without torch, so help and mistakes come at once."""

import argparse
from pathlib import Path

from omni.app.export.flags import step_numbers


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "omni slurm", description="All other arguments, such as --config, are those of `omni fit`.", allow_abbrev=False
    )
    parser.add_argument(
        "--cluster", type=Path, required=True, metavar="FILE", help="Account, partition, time and so on."
    )
    parser.add_argument("--dry-run", action="store_true", help="Print the batch script, and write nothing.")
    parser.add_argument("--export", type=Path, metavar="OUT", help="Export to this folder after training.")
    parser.add_argument(
        "--average", type=step_numbers, metavar="N,N,...", help="Make that export the mean of these steps."
    )
    return parser
