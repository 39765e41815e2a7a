"""`omni accept`: holds a run against its recipe's thresholds. It imports no torch."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from omni.app.options.recipes import find_recipe
from omni.app.run.acceptance import judge, read_thresholds
from omni.app.run.folder import RunFolder
from omni.app.run.records import read_config
from omni.modules.errors import require


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "omni accept", description="Exits with 1 unless the run has met every threshold.", allow_abbrev=False
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="The run folder.")
    parser.add_argument("--config", metavar="RECIPE", help="Take the thresholds from this recipe instead of the run's.")
    options = parser.parse_args(arguments)
    run = RunFolder(options.run).read()
    source = find_recipe(options.config) if options.config else run.folder.config_file
    verdicts = [judge(run, threshold) for threshold in read_thresholds(read_config(source).get("acceptance"), source)]
    require(verdicts, f"{source} states no thresholds. Give --config a file with an `acceptance:` list.")
    for verdict in verdicts:
        print(f"{verdict.status:<8} {verdict.threshold}: {verdict.evidence}")
    met = sum(verdict.status == "met" for verdict in verdicts)
    print(f"{run.folder} meets {met} of {len(verdicts)} thresholds.")
    return int(met < len(verdicts))
