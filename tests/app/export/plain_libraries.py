"""A script that knows nothing of Omni: log-probs of the exports in cases.json, by transformers and by vLLM."""

import json
import os
from pathlib import Path

import PIL.Image
import torch
import transformers

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCH_COMPILE_DISABLE": "1"}


def by_transformers(folder, case, image):
    inputs = {}
    if image:
        processor = transformers.AutoProcessor.from_pretrained(folder)
        inputs = {"pixel_values": processor(text=case["text"], images=[image], return_tensors="pt")["pixel_values"]}
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    logits = model(input_ids=torch.tensor([case["prompt"] + case["ids"]]), **inputs).logits[0]
    return logits[len(case["prompt"]) - 1 : -1].log_softmax(-1)[range(len(case["ids"])), case["ids"]].tolist()


def by_vllm(folder, case, image):
    from vllm import LLM, SamplingParams

    small = {"max_model_len": 512, "kv_cache_memory_bytes": 64 << 20, "enable_prefix_caching": False}
    llm = LLM(folder, dtype="float32", enforce_eager=True, **small, **case.get("engine", {}))
    prompt = {"prompt": case["text"]} | ({"multi_modal_data": {"image": image}} if image else {})
    (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=len(case["ids"]), logprobs=0))
    (served,) = output.outputs
    values = [step[token].logprob for token, step in zip(served.token_ids, served.logprobs, strict=True)]
    return {"prompt": output.prompt_token_ids, "ids": list(served.token_ids), "vllm": values}


if __name__ == "__main__":
    for folder, case in json.loads(Path("cases.json").read_text()).items():
        image = PIL.Image.open(case["image"]) if "image" in case else None
        found = {"transformers": by_transformers(folder, case, image)} | by_vllm(folder, case, image)
        Path(f"{folder}.json").write_text(json.dumps(found))
