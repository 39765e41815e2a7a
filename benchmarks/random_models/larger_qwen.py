"""Writes a random Qwen3.5 language model of about 100M parameters: `python larger_qwen.py FOLDER`.

It has the released models' head sizes and pattern of layers. Each byte of a text is one token.
"""

import sys
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast, Qwen3_5ForCausalLM, Qwen3_5TextConfig

from omni.modules.families.nemotron.tiny import byte_tokenizer

LANGUAGE = {
    "hidden_size": 768,
    "intermediate_size": 2688,
    "num_hidden_layers": 12,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "tie_word_embeddings": True,
}
# It adds two tokens to a question.
TEMPLATE = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}<|im_start|>"


def main(folder: Path) -> None:
    core = byte_tokenizer()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(**LANGUAGE, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    Qwen3_5ForCausalLM(config).save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
