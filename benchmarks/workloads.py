"""What both systems are given: the same model, rows, rollout counts, lengths and rewards."""

import json
import random
import string
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_OMNI = "a random Omni"
LARGER_QWEN = "a random Qwen3.5"
# The scripts that write these models, which are compared with the plain path.
BUILDERS = {LARGER_OMNI: "random_models/larger_omni.py", LARGER_QWEN: "random_models/larger_qwen.py"}


@dataclass(frozen=True)
class Workload:
    model: str
    images: int
    new_tokens: int
    prompts: int = 2
    rollouts: int = 8
    image_size: tuple[int, int] = (480, 320)
    question_bytes: int = 0  # if given, the question is so many random letters
    kl_coefficient: float = 0.0
    forced_length: bool = True  # or else rollouts end by themselves, and seconds are compared per generated token

    @property
    def processor_kwargs(self) -> dict[str, bool]:
        return {"do_image_splitting": False} if self.model == SMOLVLM else {}

    def model_path(self, folder: Path) -> str:
        return str(folder / "model") if self.model in BUILDERS else self.model

    def omni_options(self, folder: Path) -> dict[str, Any]:
        return {
            "model.name_or_path": self.model_path(folder),
            "model.engine": "torch",
            "model.policy.processor_kwargs": self.processor_kwargs,
            "model.rollout.group_size": self.rollouts,
            "model.rollout.max_new_tokens": self.new_tokens,
            "model.loss.kl_coefficient": self.kl_coefficient,
            "data.train": str(folder / "rows.jsonl"),
            "data.prompt_template": "{question}",
            "data.prompts_per_step": self.prompts,
            "data.rewards": [{"name": "workloads.reward", "workers": 0}],
            "data.val_fraction": 0,
            "trainer.precision": "32-true",  # on a GPU too, like TRL and the floor
        }


WORKLOADS = {
    "images": Workload(SMOLVLM, images=1, new_tokens=16),
    "multi-image": Workload(SMOLVLM, images=4, new_tokens=16),
    "long": Workload(SMOLLM, images=0, new_tokens=128),
    "reasoning": Workload(SMOLLM, images=0, new_tokens=256, kl_coefficient=0.01, forced_length=False),
    "omni": Workload(LARGER_OMNI, images=8, new_tokens=64, prompts=1, rollouts=16, image_size=(512, 512)),
    "qwen3.5": Workload(LARGER_QWEN, images=0, new_tokens=64, prompts=1, rollouts=16, question_bytes=2046),
}


def write_rows(workload: Workload, steps: int, folder: Path) -> None:
    """No image comes twice, so no cache helps."""
    noise = random.Random(0)
    rows = []
    for row in range(steps * workload.prompts):
        names = [f"{row}-{index}.png" for index in range(workload.images)]
        for name in names:
            blocks = PIL.Image.frombytes("RGB", (12, 8), noise.randbytes(12 * 8 * 3))
            blocks.resize(workload.image_size, PIL.Image.Resampling.NEAREST).save(folder / name)
        question = "How many shapes are in the image?" if names else f"Write a long story about the number {row}."
        if workload.question_bytes:
            question = "".join(noise.choices(string.ascii_lowercase, k=workload.question_bytes))
        if not workload.forced_length:
            question = _word_problem(noise)
        rows.append(json.dumps({"question": question, "images": names, "answer": "any"}) + "\n")
    (folder / "rows.jsonl").write_text("".join(rows))


def _word_problem(noise: random.Random) -> str:
    boxes, each, sold, price = (noise.randint(3, 19) for _ in range(4))
    goods = noise.choice(["apples", "pencils", "candles", "rolls"])
    return (
        f"A shop gets {boxes} boxes with {each} {goods} in each. It sells {sold} {goods} in the morning, and the rest "
        f"in the afternoon for {price} cents each. How much does it earn in the afternoon? Think step by step."
    )


def reward(response: str, answer: str = "") -> float:
    """Different for nearly every response, so that no rollout can be skipped."""
    return zlib.crc32(response.encode()) / 2**32
