"""The flags of `omni check`. They are read without torch, so help and mistakes come at once."""

import argparse
import os


def make_parser() -> argparse.ArgumentParser:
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
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(max(available, 2), 16)
    parser.add_argument("--workers", type=int, default=cores, metavar="N", help=f"Processes that read rows ({cores}).")
    parser.add_argument("--show", type=int, default=20, metavar="N", help="Findings to list of each sort (20).")
    return parser
