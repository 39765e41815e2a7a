"""Log-probs by transformers alone: its processor, its model as it loads from disk, and its own forward pass."""

import torch
import transformers

from omni.modules import PolicySettings
from omni.modules.policy.batching import plain_batch
from omni.modules.types.samples import Sample
from tests.helpers import encode, random_ids
from tests.tiny import MODELS
from tests.tiny.general import auto_inputs

TOLERANCE = 1e-5
CLEARLY = 100 * TOLERANCE  # by how much a control must differ
TEMPERATURE = 0.7
RESPONSE = random_ids(20)  # longer than the tiny models' sliding windows


def own_model(kind, folder):
    """With eager attention, since transformers' fused path leaves out a cap on the scores."""
    model = MODELS[kind]
    if model.own_model:
        return model.own_model(folder).eval()
    is_text = model.media == ("text",)
    auto = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def own_inputs(kind, folder, messages):
    model = MODELS[kind]
    return dict((model.own_inputs or auto_inputs)(folder, messages, PolicySettings(**model.settings)))


@torch.no_grad()
def own_logprobs(model, inputs, banned_ids):
    """Those of `RESPONSE` after the prompt of `inputs`."""
    tails = {"input_ids": RESPONSE, "attention_mask": torch.ones_like(RESPONSE)}
    tails |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(RESPONSE))
    longer = {name: torch.cat([inputs[name], tail[None]], dim=1) for name, tail in tails.items() if name in inputs}
    logits = model(**inputs | longer).logits[0, -len(RESPONSE) - 1 : -1]
    logits[:, banned_ids] = -torch.inf
    return (logits / TEMPERATURE).log_softmax(-1).gather(1, RESPONSE[:, None])[:, 0]


@torch.no_grad()
def logprobs(policy, encoded, make_batch=plain_batch):
    return policy(make_batch([Sample.of_response(encoded, RESPONSE)]), TEMPERATURE)


def encoded_like(policy, messages, inputs):
    """The prompt, which must have the ids that transformers' processor gave it."""
    encoded = encode(policy, messages)
    ids = inputs["input_ids"][0]
    assert torch.equal(encoded.ids, ids), policy.family.tokenizer.batch_decode([encoded.ids, ids])
    return encoded


def distance(found, expected):
    return float((found - expected).abs().max())
