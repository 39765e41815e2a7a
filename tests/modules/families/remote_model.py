"""A model repository's own code, in the manner of transformers 4.44, which Llama-Nemotron's is written for."""

import torch
from torch import nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.generation.utils import NEED_SETUP_CACHE_CLASSES_MAPPING
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

NEED_SETUP_CACHE_CLASSES_MAPPING["variable"] = None


class OldConfig(PretrainedConfig):
    model_type = "old"


class OldLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up_proj = nn.Linear(width, width)
        self.register_buffer("frequencies", 1 / torch.arange(1.0, width + 1), persistent=False)

    def forward(self, hidden, positions):
        return (hidden + self.up_proj(hidden.cumsum(1) * (positions[..., None] * self.frequencies).cos()).tanh(),)


class OldPreTrained(PreTrainedModel):
    config_class = OldConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ("OldLayer",)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data.normal_(std=0.1)


class OldModel(OldPreTrained):
    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(OldLayer(config.hidden_size) for _ in range(2))
        self.gradient_checkpointing = False
        self.post_init()

    def forward(self, attention_mask=None, position_ids=None, inputs_embeds=None, use_cache=None):
        hidden = inputs_embeds
        for layer in self.layers:
            if self.gradient_checkpointing and self.training:
                (hidden,) = self._gradient_checkpointing_func(layer.__call__, hidden, position_ids)
            else:
                (hidden,) = layer(hidden, position_ids)
        return BaseModelOutputWithPast(last_hidden_state=hidden)


class OldForCausalLM(OldPreTrained, GenerationMixin):
    _tied_weights_keys = ["lm_head.weight"]  # noqa: RUF012 (a list, as it then was)

    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = OldModel(config), nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids):
        positions = torch.arange(input_ids.shape[1])[None]
        output = self.model(position_ids=positions, inputs_embeds=self.model.embed_tokens(input_ids))
        return CausalLMOutputWithPast(logits=self.lm_head(output.last_hidden_state))
