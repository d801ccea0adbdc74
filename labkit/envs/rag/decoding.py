"""Decoding many answers to each prompt, and sharing the work that they have in common.

`generate()` would read a prompt again for each of its answers. Here a prompt is read once, answers
that have been alike so far share one row of the batch, and finished answers drop out.
"""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

#: Sampling draws from this many of the likeliest tokens, as `generate()` does by default.
SAMPLING_TOP_K = 50


class Decoder(Protocol):
    """A model's state for a batch of rows, which starts with one row for each prompt."""

    def step(self, tokens: Tensor | None, position: int) -> Tensor:
        """Read each row's last token, or None at the start. Return logits, (rows, vocabulary)."""

    def branch(self, parents: Tensor) -> None:
        """Replace the rows with copies of the rows `parents`, which are in ascending order."""


@torch.inference_mode()
def decode(
    decoder: Decoder, temperatures: Tensor, uniforms: Tensor, end_tokens: Sequence[int]
) -> list[list[list[int]]]:
    """Return token ids by prompt and answer. An answer that ended includes its end token.

    temperatures: (answers,), where 0 is greedy.
    uniforms: (prompts, answers, most new tokens). They are the only source of randomness.
    """
    prompts, per_prompt, max_new_tokens = uniforms.shape
    device = uniforms.device
    ends = torch.tensor(end_tokens, dtype=torch.long, device=device)
    uniforms, temperatures = uniforms.flatten(0, 1), temperatures.repeat(prompts)
    written = torch.full((prompts * per_prompt, max_new_tokens), -1, device=device)

    # `active` lists the answers that are still being written, and `row` gives the row of each.
    active = torch.arange(prompts * per_prompt, device=device)
    row = active // per_prompt
    tokens = None
    for position in range(max_new_tokens):
        logits = decoder.step(tokens, position)
        chosen = _sample(logits, row, temperatures[active], uniforms[active, position])
        written[active, position] = chosen
        going = ~torch.isin(chosen, ends)
        if not going.any():
            break
        # Answers that shared a row and chose the same token go on sharing one.
        active, vocabulary = active[going], logits.shape[1]
        branches, row = torch.unique(row[going] * vocabulary + chosen[going], return_inverse=True)
        decoder.branch(branches // vocabulary)
        tokens = branches % vocabulary
    answers = written.view(prompts, per_prompt, max_new_tokens).tolist()
    return [[[token for token in answer if token >= 0] for answer in group] for group in answers]


def _sample(logits: Tensor, row: Tensor, temperatures: Tensor, uniforms: Tensor) -> Tensor:
    """Draw each answer's token from softmax(top logits / temperature), by inverting its CDF.

    `logits` is (rows, vocabulary). The other arguments and the result are (answers,).
    """
    best, tokens = logits.topk(min(SAMPLING_TOP_K, logits.shape[1]))
    cumulative = (best[row] / temperatures.clamp(min=1e-6)[:, None]).softmax(-1).cumsum(-1)
    rank = (cumulative < uniforms[:, None]).sum(-1).clamp(max=best.shape[1] - 1)
    return tokens[row, torch.where(temperatures > 0, rank, 0)]


class CausalDecoder:
    """A causal language model with its own cache, over prompts that are padded on the left."""

    def __init__(self, model: Any, prompts: Sequence[Tensor]) -> None:
        self._model = model
        self._cache: Any = None
        # transformers renamed this argument after the version that Colab has.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if renamed else "past_key_values"
        self._prompts, self._mask = (
            pad_sequence(list(rows), batch_first=True, padding_side="left")
            for rows in (prompts, map(torch.ones_like, prompts))
        )

    def branch(self, parents: Tensor) -> None:
        self._cache.reorder_cache(parents)
        self._mask = self._mask[parents]

    def step(self, tokens: Tensor | None, position: int) -> Tensor:
        inputs = self._prompts
        if tokens is not None:
            inputs = tokens[:, None]
            self._mask = torch.cat([self._mask, torch.ones_like(inputs)], dim=1)
        output = self._model(
            input_ids=inputs,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: self._cache},
        )
        self._cache = output[self._cache_name]
        return output.logits[:, -1].float()


class T5Decoder:
    """T5's decoder, in which all the rows of a prompt attend to one copy of its encoding.

    `encodings` holds the encoder's output for each prompt, (its length, width).
    """

    def __init__(self, model: Any, encodings: Sequence[Tensor], max_new_tokens: int) -> None:
        self._model = model
        self._blocks = [block.layer for block in model.decoder.block]
        self._prompt_of_row = torch.arange(len(encodings), device=encodings[0].device)
        self._bias = self._blocks[0][0].SelfAttention.compute_bias(max_new_tokens, max_new_tokens)
        self._past: list[tuple[Tensor, ...]] = [() for _ in self._blocks]
        self._encodings = [encoding[None, None] for encoding in encodings]

    def branch(self, parents: Tensor) -> None:
        self._prompt_of_row = self._prompt_of_row[parents]
        self._past = [tuple(part[parents] for part in past) for past in self._past]

    def step(self, tokens: Tensor | None, position: int) -> Tensor:
        model, config = self._model, self._model.config
        if tokens is None:
            tokens = torch.full_like(self._prompt_of_row, config.decoder_start_token_id)
        prompts, counts = (
            part.tolist() for part in self._prompt_of_row.unique_consecutive(return_counts=True)
        )
        hidden = model.decoder.embed_tokens(tokens)
        for index, (own, cross, feed_forward) in enumerate(self._blocks):
            hidden = hidden + self._attend_to_answer(index, own.layer_norm(hidden), position)
            normed = cross.layer_norm(hidden)
            hidden = hidden + self._attend_to_prompt(cross.EncDecAttention, normed, prompts, counts)
            hidden = feed_forward(hidden)
        hidden = model.decoder.final_layer_norm(hidden)
        if getattr(config, "scale_decoder_outputs", config.tie_word_embeddings):
            hidden = hidden * config.d_model**-0.5
        return model.lm_head(hidden).float()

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

    def _attend_to_prompt(
        self, attention: Any, hidden: Tensor, prompts: Sequence[int], counts: Sequence[int]
    ) -> Tensor:
        """Let the rows attend to their prompts. Each of `prompts` has its count of rows in turn.

        An answer is far shorter than its prompt. So the key and value projections are applied to
        each query and its result, which gives the same as applying them to every prompt token.
        """
        heads, width = self._model.config.num_heads, hidden.shape[1]
        to_keys, to_values = (f.weight.view(heads, -1, width) for f in (attention.k, attention.v))
        queries = attention.q(hidden).view(len(hidden), heads, -1)
        queries = torch.einsum("rhk,hkw->rhw", queries, to_keys)
        encodings = [self._encodings[prompt] for prompt in prompts]
        attended = [
            scaled_dot_product_attention(query.reshape(1, 1, -1, width), each, each, scale=1.0)
            for query, each in zip(queries.split(counts), encodings, strict=True)
        ]
        joined = torch.cat(attended, dim=2).reshape(len(hidden), heads, width)
        return attention.o(torch.einsum("rhw,hkw->rhk", joined, to_values).flatten(1))
