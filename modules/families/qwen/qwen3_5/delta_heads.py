"""The part of a gated delta net that mixes tokens: its convolution and its state, for whole and for packed rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from omni.modules.families.qwen.qwen3_5 import delta_rule
from omni.modules.families.qwen.qwen3_5.delta_rule import Steps
from omni.modules.types.samples import Branches


@dataclass(frozen=True, eq=False)
class DeltaHeads:
    """The weights of all of a layer's heads, or under context parallelism of one rank's."""

    convolution: Tensor  # [channels of queries, keys and values, 1, taps]
    log_rates: Tensor  # [value heads]: of the state's decay
    step_bias: Tensor  # [value heads]
    key_width: int
    value_width: int

    def mix(self, inputs: Tensor, rates: Tensor, branches: Sequence[Branches] | None) -> Tensor:
        """[B, L, heads, width], from the `inputs` and `rates` of a `Projected`."""
        if branches is not None:
            return self._mix_branches(inputs[0], rates[0], branches)
        mixed = delta_rule.convolve(inputs, self.convolution)
        return delta_rule.run_rows(self.steps(mixed, rates), None)[0]

    def steps(self, mixed: Tensor, rates: Tensor) -> Steps:
        """From the convolution's output and the `rates` of the same tokens."""
        values = len(self.log_rates) * self.value_width
        keys = (mixed.shape[-1] - values) // 2
        query, key, value = mixed.split([keys, keys, values], dim=-1)
        strength, time_step = rates.float().chunk(2, dim=-1)
        return Steps(
            query=query.unflatten(-1, (-1, self.key_width)),
            key=key.unflatten(-1, (-1, self.key_width)),
            value=value.unflatten(-1, (-1, self.value_width)),
            log_decay=-self.log_rates.float().exp() * softplus(time_step + self.step_bias),
            strength=strength.sigmoid().to(value.dtype),
        )

    def _mix_branches(self, inputs: Tensor, rates: Tensor, branches: Sequence[Branches]) -> Tensor:
        """[L, width] in, [1, L, heads, width] out."""
        lengths, prompt_of = _sequences(branches)
        mixed = self._convolve_each(inputs.split(lengths), prompt_of)
        own_rates = rates.split(lengths)
        outputs: dict[int, Tensor] = {}

        def run(sequences: list[int], states: Tensor | None) -> Tensor:
            joined = (torch.cat([part[index] for index in sequences])[None] for part in (mixed, own_rates))
            own_lengths = tuple(lengths[index] for index in sequences)
            output, states = delta_rule.run_packed(self.steps(*joined), own_lengths, states)
            outputs.update(zip(sequences, output.split(own_lengths, dim=1), strict=True))
            return states

        starters = [index for index in range(len(lengths)) if index not in prompt_of]
        state_of = dict(zip(starters, run(starters, None), strict=True))
        if prompt_of:
            run(list(prompt_of), torch.stack([state_of[prompt] for prompt in prompt_of.values()]))
        return torch.cat([outputs[index] for index in range(len(lengths))], dim=1)

    def _convolve_each(self, sequences: Sequence[Tensor], prompt_of: dict[int, int]) -> Sequence[Tensor]:
        """Convolve all in one row, in which each comes after what it may see: its prompt's last tokens, or zeros."""
        reach = self.convolution.shape[-1] - 1
        zeros = sequences[0].new_zeros(reach, sequences[0].shape[1])
        ends = {prompt: torch.cat([zeros, sequences[prompt][-reach:]])[-reach:] for prompt in set(prompt_of.values())}
        pieces = []
        for index, sequence in enumerate(sequences):
            pieces += [ends[prompt_of[index]] if index in prompt_of else zeros, sequence]
        row = delta_rule.convolve(torch.cat(pieces)[None], self.convolution).squeeze(0)
        return row.split([len(piece) for piece in pieces])[1::2]


def _sequences(branches: Sequence[Branches]) -> tuple[list[int], dict[int, int]]:
    """The lengths of a row's sequences, in order. And for the index of each that continues a prompt, the prompt's."""
    lengths: list[int] = []
    prompt_of: dict[int, int] = {}
    for group in branches:
        if group.prompt:
            prompt = len(lengths)
            lengths.append(group.prompt)
            prompt_of |= {prompt + 1 + number: prompt for number in range(len(group.responses))}
        lengths += group.responses
    return lengths, prompt_of
