"""Frozen readers, which pack passages into a prompt and answer it at several temperatures.

A reader is any object with `pack` and `answer`. `load_reader` gives one for a T5 model or a causal
language model.
"""

import abc
import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
)

from labkit import hub
from labkit.envs.rag.decoding import SAMPLING_TOP_K, CausalDecoder, T5Decoder, decode
from labkit.envs.rag.encoding import encode_packed
from labkit.envs.rag.prompts import TEMPLATES, check_template, is_causal
from labkit.errors import InputError

__all__ = ["Answer", "Prompt", "load_reader"]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@dataclasses.dataclass(frozen=True)
class Prompt:
    """A packed prompt. `passages_read` counts the passages that fit wholly or in part."""

    tokens: tuple[Any, ...]
    passages_read: int
    was_cut: bool


@dataclasses.dataclass(frozen=True)
class Answer:
    """An answer's text, and the number of tokens that were generated for it."""

    text: str
    new_tokens: int


def load_reader(
    model: str | os.PathLike[str],
    device: str = "cpu",
    template: str = TEMPLATES["strict"],
    max_prompt_tokens: int = 512,
    max_new_tokens: int = 32,
    precision: str = "float32",
) -> "Reader":
    """Load a T5 model or a causal language model, by its hub name or its folder.

    `template` is the prompt's text, with the fields {context} and {question}. `precision` is
    "float32" or "bfloat16". A causal model on a GPU uses 16 bits in either case.
    """
    check_template(template)
    dtype = dtype_of(precision)
    folder = hub.model_folder(str(model), "reader")
    kind = CausalReader if is_causal(folder / "config.json", str(model)) else T5Reader
    with hub.quiet_loading():
        return kind(folder, device, template, max_prompt_tokens, max_new_tokens, dtype)


def dtype_of(precision: str) -> torch.dtype:
    if precision not in _DTYPES:
        raise InputError(f"precision must be float32 or bfloat16, but is {precision!r}.")
    return _DTYPES[precision]


class Reader(abc.ABC):
    """What both kinds of model share: the prompt's budget, and the seeding of samples."""

    def __init__(
        self,
        folder: Path,
        device: str,
        template: str,
        max_prompt_tokens: int,
        max_new_tokens: int,
        dtype: torch.dtype,
    ) -> None:
        self.device, self.template = device, template
        self.max_prompt_tokens, self.max_new_tokens = max_prompt_tokens, max_new_tokens
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        self.model = self._load(folder, dtype).to(device).eval()

    def pack(self, question: str, passages: Sequence[str]) -> Prompt:
        """Add the passages in order until the budget is spent. Only the context is ever cut."""
        before, after = (
            part.replace("{question}", question) for part in self.template.split("{context}")
        )
        head, tail, *bodies = self._tokenize(before, after, passages)
        room = max(self.max_prompt_tokens - len(head) - len(tail), 0)
        context: list[int] = []
        read = 0
        while read < len(bodies) and len(context) < room:
            context += bodies[read]
            read += 1
        was_cut = len(context) > room or read < len(bodies)
        return Prompt((*head, *context[:room], *tail), read, was_cut)

    def answer(
        self, prompts: Sequence[Prompt], temperatures: Sequence[float] = (0.0,)
    ) -> list[list[Answer]]:
        """For each prompt, return one answer for each of the temperatures, where 0 is greedy.

        Each prompt seeds its own sampling, so its answers don't depend on the rest of the batch.
        """
        written = self._write(prompts, temperatures)
        return [[self._as_answer(tokens) for tokens in group] for group in written]

    def generate(self, prompt: Prompt, temperature: float) -> Answer:
        """Return one answer from transformers' own `generate()`, as a deployed system would."""
        inputs = torch.tensor([prompt.tokens], device=self.device)
        sampling = {"temperature": temperature, "top_k": SAMPLING_TOP_K} if temperature else {}
        written = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            do_sample=bool(temperature),
            max_new_tokens=self.max_new_tokens,
            **sampling,
        )
        start = 1 if self.model.config.is_encoder_decoder else len(prompt.tokens)
        return self._as_answer(written[0, start:].tolist())

    @torch.inference_mode()
    def draft(self, prompts: Sequence[Prompt]) -> list[tuple[str, np.ndarray]]:
        """Return each prompt's greedy answer, and the log-probabilities of its tokens."""
        drafts = []
        for prompt, (tokens,) in zip(prompts, self._write(prompts, [0.0]), strict=True):
            logits = self._answer_logits(prompt, tokens)
            labels = torch.tensor(tokens, device=self.device)
            log_probs = logits.log_softmax(-1).gather(-1, labels[:, None]).flatten()
            drafts.append((self._as_answer(tokens).text, log_probs.double().cpu().numpy()))
        return drafts

    def _decode(
        self, decoder: Any, prompts: Sequence[Prompt], temperatures: Sequence[float]
    ) -> list[list[list[int]]]:
        shape = (len(temperatures), self.max_new_tokens)
        uniforms = np.stack([np.random.default_rng(list(p.tokens)).random(shape) for p in prompts])
        return decode(
            decoder,
            torch.tensor(temperatures, dtype=torch.float32, device=self.device),
            torch.tensor(uniforms, dtype=torch.float32, device=self.device),
            np.atleast_1d(self.model.generation_config.eos_token_id).tolist(),
        )

    def _as_answer(self, tokens: list[int]) -> Answer:
        """Keep only the first line, since a base model goes on writing after it has answered."""
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return Answer(text.strip().partition("\n")[0].strip(), len(tokens))

    @abc.abstractmethod
    def _load(self, folder: Path, dtype: torch.dtype) -> Any: ...

    @abc.abstractmethod
    def _tokenize(self, before: str, after: str, passages: Sequence[str]) -> list[list[int]]:
        """Return the tokens before the context, those after it, and then each passage's."""

    @abc.abstractmethod
    def _write(
        self, prompts: Sequence[Prompt], temperatures: Sequence[float]
    ) -> list[list[list[int]]]:
        """Return the answers' token ids, by prompt and temperature."""

    @abc.abstractmethod
    def _answer_logits(self, prompt: Prompt, answer: list[int]) -> Tensor:
        """Return the logits that predict each token of the answer, (its length, vocabulary)."""


class T5Reader(Reader):
    """A T5 model. It never runs in float16, in which T5 overflows."""

    def _load(self, folder: Path, dtype: torch.dtype) -> Any:
        model: Any = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=dtype)
        if model.config.dense_act_fn == "gelu_new":  # Torch has this function as one fused kernel.
            for block in (*model.encoder.block, *model.decoder.block):
                block.layer[-1].DenseReluDense.act = torch.nn.GELU(approximate="tanh")
        return model

    def _tokenize(self, before: str, after: str, passages: Sequence[str]) -> list[list[int]]:
        texts = [before.strip(), after.strip(), *passages]
        head, tail, *bodies = self.tokenizer(
            texts, add_special_tokens=False, verbose=False
        ).input_ids
        return [head, [*tail, self.tokenizer.eos_token_id], *bodies]

    @torch.inference_mode()
    def _write(
        self, prompts: Sequence[Prompt], temperatures: Sequence[float]
    ) -> list[list[list[int]]]:
        tokens = [prompt.tokens for prompt in prompts]
        is_packed = self.device == "cpu" and self.model.dtype == torch.bfloat16
        encodings = encode_packed(self.model.encoder, tokens) if is_packed else self._encode(tokens)
        decoder = T5Decoder(self.model, encodings, self.max_new_tokens)
        return self._decode(decoder, prompts, temperatures)

    def _answer_logits(self, prompt: Prompt, answer: list[int]) -> Tensor:
        inputs, labels = (torch.tensor([t], device=self.device) for t in (prompt.tokens, answer))
        return self.model(inputs, labels=labels).logits[0].float()

    def _encode(self, prompts: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """Encode the prompts in batches of similar length, and return them without padding."""
        batches: list[list[int]] = []
        for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
            if batches and self._fits(len(prompts[index]), [len(prompts[i]) for i in batches[-1]]):
                batches[-1].append(index)
            else:
                batches.append([index])
        encodings: dict[int, Tensor] = {}
        for batch in batches:
            rows = [torch.tensor(prompts[index], device=self.device) for index in batch]
            mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            hidden = self.model.encoder(
                input_ids=pad_sequence(rows, batch_first=True),
                attention_mask=None if mask.all() else mask,
            ).last_hidden_state
            encodings |= {i: hidden[n, : len(prompts[i])] for n, i in enumerate(batch)}
        return [encodings[index] for index in range(len(prompts))]

    def _fits(self, length: int, batch_lengths: Sequence[int]) -> bool:
        """Padding is slow on a CPU, so there a batch holds prompts of one length only."""
        if self.device == "cpu":
            return length == batch_lengths[0] and len(batch_lengths) < 4
        return len(batch_lengths) < 32


class CausalReader(Reader):
    """A causal language model. If it has a chat template, the prompt is the user's message."""

    def _load(self, folder: Path, dtype: torch.dtype) -> Any:
        if self.device != "cpu":
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            dtype = torch.bfloat16 if has_bfloat16 else torch.float16
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        # The action sets the temperature, so the model's own sampling settings are dropped.
        ends = [*np.atleast_1d(model.generation_config.eos_token_id), self.tokenizer.eos_token_id]
        ends = [int(token) for token in ends if token is not None]
        model.generation_config = GenerationConfig(eos_token_id=ends, pad_token_id=ends[0])
        positions = getattr(model.config, "max_position_embeddings", math.inf)
        if self.max_prompt_tokens + self.max_new_tokens > positions:
            raise InputError(
                f"max_prompt_tokens and max_new_tokens add up to more than the {positions:,} "
                "tokens that the reader can take. Lower one of them."
            )
        self._opening, self._closing = self._frame()
        return model

    def _frame(self) -> list[list[int]]:
        """Return the tokens that the model expects before a prompt's text, and those after it."""
        tokenizer, mark = self.tokenizer, "LABKIT_MESSAGE"
        if not tokenizer.chat_template:
            return [[t for t in tokenizer(mark).input_ids[:1] if t == tokenizer.bos_token_id], []]
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": mark}],
            add_generation_prompt=True,
            enable_thinking=False,
            tokenize=False,
        )
        return tokenizer(chat.split(mark), add_special_tokens=False).input_ids

    def _tokenize(self, before: str, after: str, passages: Sequence[str]) -> list[list[int]]:
        texts = [before.rstrip(" "), after, *(f" {passage}" for passage in passages)]
        # A passage that spells out a special token stays plain text.
        head, tail, *bodies = self.tokenizer(
            texts, add_special_tokens=False, split_special_tokens=True, verbose=False
        ).input_ids
        return [self._opening + head, tail + self._closing, *bodies]

    def _write(
        self, prompts: Sequence[Prompt], temperatures: Sequence[float]
    ) -> list[list[list[int]]]:
        # Each answer that differs gets its own copy of its prompt's cache, so batches are small.
        size = 1 if self.device == "cpu" else 4
        written = []
        for start in range(0, len(prompts), size):
            batch = prompts[start : start + size]
            rows = [torch.tensor(prompt.tokens, device=self.device) for prompt in batch]
            written += self._decode(CausalDecoder(self.model, rows), batch, temperatures)
        return written

    def _answer_logits(self, prompt: Prompt, answer: list[int]) -> Tensor:
        inputs = torch.tensor([[*prompt.tokens, *answer[:-1]]], device=self.device)
        return self.model(inputs, logits_to_keep=len(answer)).logits[0, -len(answer) :].float()
