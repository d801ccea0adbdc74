"""Decoding many answers per prompt with a T5 model, sharing all the work that they have in common.

`generate()` would copy each prompt's encoding for each answer. Here the answers to a prompt attend
to one copy, answers that have so far been alike are one row, and finished ones drop out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

#: Sampling draws from this many of the likeliest tokens, as `generate()` does by default.
SAMPLED_FROM = 50


@torch.inference_mode()
def decode(
    model: Any, encodings: Sequence[Tensor], temperatures: Tensor, uniforms: Tensor
) -> list[list[list[int]]]:
    """Token ids by prompt and answer, each with its end token if it got that far.

    encodings: the encoder's output for each prompt, (its length, width).
    temperatures: (answers,), where 0 is greedy.
    uniforms: (prompts, answers, most new tokens), the only source of chance.
    """
    prompts, per_prompt, longest = uniforms.shape
    device = uniforms.device
    decoder = _Decoder(model, encodings, longest)
    uniforms, temperatures = uniforms.flatten(0, 1), temperatures.repeat(prompts)
    written = torch.full((prompts * per_prompt, longest), -1, device=device)

    live = torch.arange(prompts * per_prompt, device=device)  # answers still being written
    row = live // per_prompt  # the decoder's row for each of them
    tokens = torch.full((prompts,), model.config.decoder_start_token_id, device=device)
    for position in range(longest):
        logits = decoder.step(tokens, position)
        chosen = _choose(logits, row, temperatures[live], uniforms[live, position])
        written[live, position] = chosen
        going = chosen != model.config.eos_token_id
        if not going.any():
            break
        live, vocabulary = live[going], logits.shape[1]
        branches, row = torch.unique(row[going] * vocabulary + chosen[going], return_inverse=True)
        decoder.branch(branches // vocabulary)
        tokens = branches % vocabulary
    answers = written.view(prompts, per_prompt, longest).tolist()
    return [[[token for token in answer if token >= 0] for answer in group] for group in answers]


def _choose(logits: Tensor, row: Tensor, temperatures: Tensor, uniforms: Tensor) -> Tensor:
    best, tokens = logits.topk(min(SAMPLED_FROM, logits.shape[1]))
    cumulative = (best[row] / temperatures.clamp(min=1e-6)[:, None]).softmax(-1).cumsum(-1)
    rank = (cumulative < uniforms[:, None]).sum(-1).clamp(max=best.shape[1] - 1)
    return tokens[row, torch.where(temperatures > 0, rank, 0)]


class _Decoder:
    """The model's decoder over rows that branch and end. Rows stay grouped by prompt."""

    def __init__(self, model: Any, encodings: Sequence[Tensor], longest: int) -> None:
        self._model = model
        self._blocks = [block.layer for block in model.decoder.block]
        self._prompt_of_row = torch.arange(len(encodings), device=encodings[0].device)
        self._bias = self._blocks[0][0].SelfAttention.compute_bias(longest, longest)
        self._past: list[tuple[Tensor, ...]] = [() for _ in self._blocks]
        # By block, then prompt: keys and values of (1, heads, prompt length, head width).
        self._memory = [
            [
                (self._heads(attention.k(encoding)), self._heads(attention.v(encoding)))
                for encoding in encodings
            ]
            for attention in (block[1].EncDecAttention for block in self._blocks)
        ]

    def branch(self, parents: Tensor) -> None:
        self._prompt_of_row = self._prompt_of_row[parents]
        self._past = [tuple(part[parents] for part in past) for past in self._past]

    def step(self, tokens: Tensor, position: int) -> Tensor:
        """Next-token logits, (rows, vocabulary)."""
        model, config = self._model, self._model.config
        prompts, counts = (
            part.tolist() for part in self._prompt_of_row.unique_consecutive(return_counts=True)
        )
        hidden = model.decoder.embed_tokens(tokens)
        for index, (own, cross, feed_forward) in enumerate(self._blocks):
            hidden = hidden + self._attend_to_answer(index, own.layer_norm(hidden), position)
            queries = cross.EncDecAttention.q(cross.layer_norm(hidden)).split(counts)
            memory = [self._memory[index][prompt] for prompt in prompts]
            attended = [
                scaled_dot_product_attention(self._heads(query), keys, values, scale=1.0)
                for query, (keys, values) in zip(queries, memory, strict=True)
            ]
            joined = torch.cat(attended, dim=2)[0].transpose(0, 1).flatten(1)
            hidden = feed_forward(hidden + cross.EncDecAttention.o(joined))
        hidden = model.decoder.final_layer_norm(hidden)
        if getattr(config, "scale_decoder_outputs", config.tie_word_embeddings):
            hidden = hidden * config.d_model**-0.5
        return model.lm_head(hidden)

    def _attend_to_answer(self, index: int, hidden: Tensor, position: int) -> Tensor:
        attention = self._blocks[index][0].SelfAttention
        shape = (len(hidden), self._model.config.num_heads, 1, -1)
        query, keys, values = (
            f(hidden).view(shape) for f in (attention.q, attention.k, attention.v)
        )
        if past := self._past[index]:
            keys, values = torch.cat([past[0], keys], dim=2), torch.cat([past[1], values], dim=2)
        self._past[index] = (keys, values)
        bias = self._bias[:, :, position : position + 1, : position + 1]
        attended = scaled_dot_product_attention(query, keys, values, bias, scale=1.0)
        return attention.o(attended.flatten(1))

    def _heads(self, rows: Tensor) -> Tensor:
        """(rows, heads * width) -> (1, heads, rows, width)"""
        return rows.view(1, len(rows), self._model.config.num_heads, -1).transpose(1, 2)
