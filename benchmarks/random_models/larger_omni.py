"""Writes a random Omni of about 100M parameters: `python larger_omni.py FOLDER`."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import NemotronH_Omni_Reasoning_V3

from omni.modules import build_tiny_omni
from omni.modules.families.nemotron.config import native_omni_config
from omni.modules.families.transformers_compat import checkpoint_tensors

LANGUAGE = {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "head_dim": 64,
    "mamba_num_heads": 16,
    "mamba_head_dim": 64,
    "ssm_state_size": 64,
    "chunk_size": 64,
    "n_routed_experts": 32,
    "moe_intermediate_size": 448,
    "moe_shared_expert_intermediate_size": 896,
}


def main(folder: Path) -> None:
    build_tiny_omni(folder, layers="MEMEM*EMEMEM*E")
    config, processor = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "preprocessor_config")
    )
    config["llm_config"] |= LANGUAGE
    config["vision_config"]["max_img_size"], processor["max_num_patches"] = 512, 1024  # 256 tokens an image
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    torch.manual_seed(0)
    model = NemotronH_Omni_Reasoning_V3(native_omni_config(config))
    weights = checkpoint_tensors(model, model.state_dict())
    save_file({name: value.contiguous() for name, value in weights.items()}, folder / "model.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
