"""Trains a few random layers of Nemotron Omni's real widths on one GPU: their memory beside the plan, and their time.

It needs a GPU of 80 GB and no download. Further options, such as `--model.policy.compile true`, go to `omni fit`.
"""

import argparse
import json
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))  # the published sizes are those of the tests

import torch
from safetensors.torch import save_file
from torch.profiler import ProfilerActivity, profile

from omni.app.main import main as omni
from omni.app.memory.command import make_plan
from omni.app.options.parser import parse_options
from omni.modules import PolicySettings
from omni.modules.families.loading import load_family
from omni.modules.families.transformers_compat import checkpoint_tensors
from omni.modules.types.rollouts import Step
from tests import real_sizes
from tests.helpers import encoded_image, picture, read_jsonl, write_jsonl

GB = 1e9
STEPS = 4  # the first two compile and tune kernels, the third is timed, and the last is profiled
OPTIONS = f"""
    --config one-gpu.yaml --model.engine torch --trainer.precision bf16-mixed --trainer.max_steps {STEPS}
    --model.policy.context_length 8192 --model.policy.micro_batch_tokens 8192
    --model.rollout.group_size 16 --model.rollout.max_new_tokens 448 --model.optimizer.rollouts_per_update 32
    --data.prompts_per_step 4 --trainer.limit_val_batches 0 --trainer.enable_checkpointing false
"""


def coin(response: str, answer: str) -> float:
    """A reward that varies within every group, so that no rollout is skipped."""
    return random.random()


def write_model(folder: Path, layers: str) -> None:
    family = load_family(real_sizes.nemotron_omni(folder, layers), PolicySettings())
    with torch.device("cuda"):
        model = family.model_class._from_config(family.config, dtype=torch.bfloat16)
    weights = checkpoint_tensors(model, model.state_dict())
    save_file({name: value.contiguous().cpu() for name, value in weights.items()}, folder / "model.safetensors")


def write_rows(folder: Path) -> str:
    """Each has an image of 1,024 tokens, which no other row has."""
    rows = []
    for index in range(4 * STEPS):
        image = folder / f"{index}.png"
        image.write_bytes(encoded_image(picture(index, (1024, 1024)).load()))
        rows.append({"question": "What is shown?", "answer": "noise", "images": [str(image)]})
    return write_jsonl(folder / "rows.jsonl", rows)


class Meter:
    """Notes the GPU's memory in each phase of a step, and profiles the last update."""

    def __init__(self) -> None:
        self.allocated: dict[str, float] = defaultdict(float)
        self.in_use: dict[str, float] = defaultdict(float)  # as nvidia-smi counts it
        self.profiler = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])
        self._updates = 0
        self._timed = Step.timed

    @contextmanager
    def timed(self, step: Step, phase: str) -> Iterator[None]:
        self._updates += phase == "update"
        is_profiled = phase == "update" and self._updates == STEPS
        torch.cuda.reset_peak_memory_stats()
        with self.profiler if is_profiled else nullcontext(), self._timed(step, phase):
            yield
        free, total = torch.cuda.mem_get_info()
        self.allocated[phase] = max(self.allocated[phase], torch.cuda.max_memory_allocated())
        self.in_use[phase] = max(self.in_use[phase], total - free)


def measure(model: Path, scratch: Path, further: list[str]) -> None:
    run = scratch / "run"
    options = [*OPTIONS.split(), "--model.name_or_path", str(model), "--data.train", write_rows(scratch)]
    options += ["--data.rewards", f"{__file__}:coin", "--trainer.default_root_dir", str(run), *further]
    plan = make_plan(parse_options(options))
    meter = Meter()
    with patch.object(Step, "timed", lambda step, phase: meter.timed(step, phase)):
        sys.argv = ["omni", "fit", *options]
        if status := omni():
            raise SystemExit(status)

    print(meter.profiler.key_averages().table(sort_by="self_cuda_time_total", row_limit=45, max_name_column_width=70))
    print(f"{plan.trained:,} trained parameters on {torch.cuda.get_device_name()}, torch {torch.__version__}")
    for phase, parts in plan.phases.items():
        print(f"Plan for {phase}: {sum(parts.values()) / GB:.1f} GB", {k: round(v / GB, 1) for k, v in parts.items()})
    for phase, allocated in meter.allocated.items():
        print(f"{phase}: {allocated / GB:.1f} GB allocated at most, {meter.in_use[phase] / GB:.1f} GB in use")
    timed = next(row for row in read_jsonl(run / "metrics.jsonl") if row["step"] == STEPS - 1 and "train/loss" in row)
    print(json.dumps({name: round(value, 4) for name, value in timed.items() if isinstance(value, float)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", default="MEM*E", help="a letter for each: M Mamba, E experts, * attention")
    parser.add_argument("--model", type=Path, help="a folder in which the random model is kept for further runs")
    own, further = parser.parse_known_args()
    with TemporaryDirectory() as scratch:
        model = own.model or Path(scratch, "model")
        if not (model / "model.safetensors").exists():
            write_model(model, own.layers)
            torch.cuda.empty_cache()
        measure(model, Path(scratch), further)


if __name__ == "__main__":
    main()
