"""The share of a demo step that is not model work: data, image processing, grading, logging and Lightning."""

import statistics
import tempfile
from pathlib import Path

from measuring import omni_fit

MODEL_WORK = ("towers", "refit", "generate", "score", "update")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        result = omni_fit(Path(scratch), 5, {"config": "demo.yaml"}, forced_length=False)
    shares = [1 - sum(step[phase] for phase in MODEL_WORK) / step["step"] for step in result.steps]
    print(f"A step takes {result.spread()}, after a start-up of {result.start_up:.0f} s.")
    print(f"Not model work: {statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})")


if __name__ == "__main__":
    main()
