"""An imitation of Llama-Nemotron's own code: its names, its calls, and attention as a plain product."""

import torch
from torch import nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast


class DeciLMConfig(PretrainedConfig):
    model_type = "nemotron-nas"


def rotated(states, cos, sin):
    first, second = states.chunk(2, dim=-1)
    return states * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


class DeciLMAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.head_dim = width // config.num_attention_heads
        self.repeats = config.num_attention_heads // config.num_key_value_heads
        self.scale = getattr(config, "attention_scale", self.head_dim**-0.5)  # the real code has no such field
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, width // self.repeats, bias=False)
        self.v_proj = nn.Linear(width, width // self.repeats, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)

    def forward(self, hidden_states, attention_mask=None, past_key_value=None, position_embeddings=None):
        query = rotated(self.heads(self.q_proj(hidden_states)), *position_embeddings)
        key = rotated(self.heads(self.k_proj(hidden_states)), *position_embeddings)
        value = self.heads(self.v_proj(hidden_states))
        scores = query @ key.repeat_interleave(self.repeats, dim=1).mT * self.scale + attention_mask
        weights = scores.softmax(-1, dtype=torch.float32).to(query.dtype)
        output = weights @ value.repeat_interleave(self.repeats, dim=1)
        return self.o_proj(output.transpose(1, 2).flatten(2)), None, past_key_value

    def heads(self, states):
        return states.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)


class DeciLMRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden):
        exact = hidden.float()
        return self.weight * (exact * (exact.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(hidden.dtype)


class DeciLMDecoderLayer(nn.Module):
    def __init__(self, config, has_attention):
        super().__init__()
        width = config.hidden_size
        self.input_layernorm = DeciLMRMSNorm(width) if has_attention else None
        self.self_attn = DeciLMAttention(config) if has_attention else None
        self.post_attention_layernorm = DeciLMRMSNorm(width)
        self.gate_proj = nn.Linear(width, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(width, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, width, bias=False)

    def forward(self, hidden, mask, rotation):
        if self.self_attn is not None:
            normed = self.input_layernorm(hidden)
            attended, _, _ = self.self_attn(hidden_states=normed, attention_mask=mask, position_embeddings=rotation)
            hidden = hidden + attended
        normed = self.post_attention_layernorm(hidden)
        return (hidden + self.down_proj(nn.functional.silu(self.gate_proj(normed)) * self.up_proj(normed)),)


class DeciLMPreTrainedModel(PreTrainedModel):
    config_class = DeciLMConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ("DeciLMDecoderLayer",)
    _supports_sdpa = False

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data.normal_(std=0.3)


class DeciLMModel(DeciLMPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        attends = [index < config.attention_layers for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(DeciLMDecoderLayer(config, has_attention) for has_attention in attends)
        self.norm = DeciLMRMSNorm(config.hidden_size)
        head_dim = config.hidden_size // config.num_attention_heads
        self.register_buffer("inv_freq", 100 ** -(torch.arange(0, head_dim, 2) / head_dim), persistent=False)
        self.gradient_checkpointing = False
        self.post_init()

    def forward(self, attention_mask=None, position_ids=None, inputs_embeds=None, use_cache=None):
        hidden = inputs_embeds
        angles = (position_ids[..., None] * self.inv_freq).repeat(1, 1, 2)
        rotation = (angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype))
        mask = hidden.new_full((hidden.shape[1],) * 2, torch.finfo(hidden.dtype).min).triu(1)
        for layer in self.layers:
            if self.gradient_checkpointing and self.training:
                (hidden,) = self._gradient_checkpointing_func(layer.__call__, hidden, mask, rotation)
            else:
                (hidden,) = layer(hidden, mask, rotation)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden))


class DeciLMForCausalLM(DeciLMPreTrainedModel, GenerationMixin):
    def __init__(self, config):
        super().__init__(config)
        self.model = DeciLMModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids):
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        output = self.model(position_ids=positions, inputs_embeds=self.model.embed_tokens(input_ids))
        return CausalLMOutputWithPast(logits=self.lm_head(output.last_hidden_state))
