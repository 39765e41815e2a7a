"""Times TRL: `python with_trl.py WORKLOAD FOLDER STEPS [OVERRIDES]`, the last a JSON object for `GRPOConfig`."""

import json
import sys
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import transformers
from datasets import Dataset
from measuring import Clock, peak_bytes
from trl import GRPOConfig, GRPOTrainer
from workloads import WORKLOADS, Workload, reward


class Timer(transformers.TrainerCallback):
    tokens = 0  # generated in this step

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.clock = Clock()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.clock.end_step(tokens=self.tokens)


def load(workload: Workload) -> tuple[Any, Any]:
    kind = transformers.AutoModelForImageTextToText if workload.images else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(workload.model, dtype=torch.float32).requires_grad_(False)
    for trained in (model.get_decoder(), model.get_output_embeddings()):
        trained.requires_grad_(True)
    return model, transformers.AutoProcessor.from_pretrained(
        workload.model, padding_side="left", **workload.processor_kwargs
    )


def dataset(folder: Path) -> Dataset:
    rows = []
    for row in map(json.loads, (folder / "rows.jsonl").read_text().splitlines()):
        images = {"images": [PIL.Image.open(folder / name) for name in row["images"]]} if row["images"] else {}
        rows.append({"prompt": [{"role": "user", "content": row["question"]}], **images})
    return Dataset.from_list(rows)


def main(name: str, folder: Path, steps: int, overrides: dict[str, Any]) -> None:
    workload = WORKLOADS[name]
    timer = Timer()
    model, processor = load(workload)

    def rewards(completions: list[list[dict[str, str]]], completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths = list(map(len, completion_ids))
        assert not workload.forced_length or set(lengths) == {workload.new_tokens}, "a rollout stopped early"
        timer.tokens = sum(lengths)
        return [reward(completion[0]["content"]) for completion in completions]

    settings = {
        "output_dir": str(folder / "trl"),
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},  # for the reference
        # One update per generation, so there is no old-policy pass.
        "per_device_train_batch_size": workload.rollouts,
        "gradient_accumulation_steps": workload.prompts,
        "num_generations": workload.rollouts,
        "beta": workload.kl_coefficient,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "pad_to_multiple_of": None,  # padding only helps cuDNN's attention, which takes no float32
        # With images or natural lengths, compiling made its first steps much slower.
        "torch_compile": workload.forced_length and not workload.images,
        "max_completion_length": workload.new_tokens,
        "generation_kwargs": {"min_new_tokens": workload.new_tokens} if workload.forced_length else {},
        "max_steps": steps,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    config = GRPOConfig(**settings | overrides)
    GRPOTrainer(model, rewards, config, dataset(folder), processing_class=processor, callbacks=[timer]).train()
    timer.clock.write(folder, peak_bytes())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), json.loads("".join(sys.argv[4:]) or "{}"))
