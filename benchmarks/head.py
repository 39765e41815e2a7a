"""The memory that the output head adds, backward pass included, at Nemotron's vocabulary."""

import sys

import torch
from measuring import peak_bytes, python, resident_bytes

from omni.modules.policy.head import token_logprobs

TOKENS = 8192
VOCABULARY = 131072
WIDTH = 64  # a narrow head: its weight's gradient does not depend on the chunk


def added_bytes(chunk: int) -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    head = torch.nn.Linear(WIDTH, VOCABULARY, bias=False, device=device)
    hidden = torch.randn(TOKENS, WIDTH, device=device, requires_grad=True)
    banned, targets = torch.arange(TOKENS + 1, device=device).tensor_split([1])
    before = resident_bytes()
    token_logprobs(hidden, head, targets, banned, 1.0, chunk).sum().backward()
    return peak_bytes() - before


if __name__ == "__main__":
    if sys.argv[1:]:
        print(added_bytes(int(sys.argv[1])))
    else:
        for chunk in (128, 1024, TOKENS):  # each in a new process, with no freed memory to reuse
            print(f"head_chunk_tokens {chunk}: {int(python(__file__, chunk)) / 2**20:.0f} MiB", flush=True)
