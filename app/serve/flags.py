"""The flags that `omni serve` has besides the options of `omni fit`. It imports no torch."""

import argparse


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "omni serve", description="All other arguments, such as --config, are those of `omni fit`.", allow_abbrev=False
    )
    parser.add_argument("--host", default="127.0.0.1", help="Any but loopback needs OMNI_SERVER_TOKEN to be set.")
    parser.add_argument("--port", type=int, default=8000, help="Default: 8000.")
    parser.add_argument("--dry-run", action="store_true", help="Print the vLLM command instead.")
    return parser
