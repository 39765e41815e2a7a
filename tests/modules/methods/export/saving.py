"""Short fits with a stock Trainer, and log-probs by the policy and by plain libraries."""

from pathlib import Path

import torch
import transformers
import yaml
from lightning.pytorch import Trainer

from omni.datamodules import PromptDataModule
from omni.modules import SFT, LoRASettings, OptimizerSettings
from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.policy.batching import plain_batch
from tests.helpers import encode, question, sample

LORA = LoRASettings(rank=2, alpha=3)
FAST = OptimizerSettings(learning_rate=0.03)


def rows(**options):
    file = Path("rows.csv")
    if not file.exists():
        file.write_text("question,answer\n" + "".join(f"Say {n}.,{n}\n" for n in range(6)))
    return PromptDataModule(str(file.absolute()), **{"val": "rows.csv", "prompts_per_step": 2} | options)


def stock_trainer(steps=2, **options):
    return Trainer(max_steps=steps, accelerator="cpu", enable_progress_bar=False, **options)


def fitted(path, steps=2, trainer=None, data=None, **settings):
    module = SFT(path, **{"optimizer": FAST} | settings)
    stock_trainer(steps, **trainer or {}).fit(module, datamodule=rows(**data or {}))
    return module


@torch.no_grad()
def scored(policy):
    """The tokens of a sample, and the policy's log-probs of its last twelve."""
    with outer_weights_gathered(policy):
        item = sample(encode(policy, question()), 12)
    return torch.cat([item.prefix.ids, item.targets]), policy(plain_batch([item]))


@torch.no_grad()
def assert_same_logprobs(model, policy, tolerance=1e-4):
    """`model` is one of transformers or peft."""
    ids, expected = scored(policy)
    logits = model(input_ids=ids[None]).logits[0, -13:-1].float()
    logits[:, policy.banned_ids] = -torch.inf
    torch.testing.assert_close(logits.log_softmax(-1)[range(12), ids[-12:]], expected, atol=tolerance, rtol=0)


def plain_model(folder, kind="llama"):
    is_text = kind in ("llama", "qwen3-moe", "nemotron-h")
    auto = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def card(folder):
    """The header and the text."""
    _, header, text = Path(folder, "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(header), text
