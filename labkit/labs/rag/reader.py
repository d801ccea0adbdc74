"""The frozen T5 reader: packing a prompt, and answering it at every temperature."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from labkit import hub
from labkit.labs.rag.actions import TEMPERATURES
from labkit.labs.rag.decoding import SAMPLED_FROM, decode
from labkit.labs.rag.settings import PipelineSettings

_INSTRUCTIONS = {
    "strict": "Answer the question using the context. Give only the answer. Context:",
    "loose": "Context:",
}
_GPU_BATCH = 32


@dataclasses.dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    passages_read: int  # wholly or in part
    was_cut: bool


@dataclasses.dataclass(frozen=True)
class Answer:
    text: str
    new_tokens: int


class Reader:
    def __init__(self, folder: Path, settings: PipelineSettings, device: str) -> None:
        self._settings = settings
        self._device = device
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        # T5 overflows in fp16.
        with hub.quiet_loading():
            model: Any = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
        self.model = model.to(device).eval()
        if model.config.dense_act_fn == "gelu_new":  # the same function as one fused kernel
            for block in (*model.encoder.block, *model.decoder.block):
                block.layer[-1].DenseReluDense.act = torch.nn.GELU(approximate="tanh")

    def pack(self, question: str, passages: Sequence[str]) -> Prompt:
        """Passages in order until the budget is spent. The question is never cut."""
        texts = [_INSTRUCTIONS[self._settings.prompt], f"Question: {question} Answer:", *passages]
        head, tail, *bodies = self.tokenizer(
            texts, add_special_tokens=False, verbose=False
        ).input_ids
        tail.append(self.tokenizer.eos_token_id)
        room = max(self._settings.max_prompt_tokens - len(head) - len(tail), 0)
        context: list[int] = []
        read = 0
        while read < len(bodies) and len(context) < room:
            context += bodies[read]
            read += 1
        was_cut = len(context) > room or read < len(bodies)
        return Prompt((*head, *context[:room], *tail), read, was_cut)

    def answer(self, prompts: Sequence[tuple[int, ...]]) -> list[list[Answer]]:
        """For each prompt: the greedy answer, then the samples at each temperature in turn.

        Each prompt seeds its own sampling, so its answers don't depend on its neighbours.
        """
        samples, longest = self._settings.answers_per_temperature, self._settings.max_new_tokens
        temperatures = [0.0, *np.repeat(TEMPERATURES[1:], samples)]
        shape = (len(temperatures), longest)
        uniforms = np.stack([np.random.default_rng(list(p)).random(shape) for p in prompts])
        answers = decode(
            self.model,
            self._encode(prompts),
            torch.tensor(temperatures, dtype=torch.float32, device=self._device),
            torch.tensor(uniforms, dtype=torch.float32, device=self._device),
        )
        return [[self._as_answer(tokens) for tokens in group] for group in answers]

    def generate(self, prompt: tuple[int, ...], temperature: float) -> Answer:
        """One answer from the library's own `generate()`, which `answer` is checked against."""
        sampling = {"temperature": temperature, "top_k": SAMPLED_FROM} if temperature else {}
        written = self.model.generate(
            torch.tensor([prompt], device=self._device),
            do_sample=bool(temperature),
            max_new_tokens=self._settings.max_new_tokens,
            **sampling,
        )
        return self._as_answer(written[0, 1:].tolist())

    @torch.inference_mode()
    def draft(self, prompts: Sequence[tuple[int, ...]]) -> list[tuple[str, np.ndarray]]:
        """Each prompt's greedy answer, and the log-probabilities of its tokens."""
        encodings, longest = self._encode(prompts), self._settings.max_new_tokens
        unused = torch.zeros((len(prompts), 1, longest), device=self._device)
        greedy = decode(self.model, encodings, torch.zeros(1, device=self._device), unused)
        drafts = []
        for encoding, (tokens,) in zip(encodings, greedy, strict=True):
            labels = torch.tensor([tokens], device=self._device)
            logits = self.model(encoder_outputs=(encoding[None],), labels=labels).logits
            log_chances = logits.log_softmax(-1).gather(-1, labels[..., None]).flatten()
            drafts.append((self._as_answer(tokens).text, log_chances.double().cpu().numpy()))
        return drafts

    def _as_answer(self, tokens: list[int]) -> Answer:
        return Answer(self.tokenizer.decode(tokens, skip_special_tokens=True).strip(), len(tokens))

    @torch.inference_mode()
    def _encode(self, prompts: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        """In batches of similar length; on a CPU, where padding is dear, of equal length."""
        batches: list[list[int]] = []
        for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
            if batches and self._fits(
                len(prompts[index]), len(prompts[batches[-1][0]]), batches[-1]
            ):
                batches[-1].append(index)
            else:
                batches.append([index])
        encodings: dict[int, torch.Tensor] = {}
        for batch in batches:
            rows = [torch.tensor(prompts[index], device=self._device) for index in batch]
            mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            hidden = self.model.encoder(
                input_ids=pad_sequence(rows, batch_first=True),
                attention_mask=None if mask.all() else mask,
            ).last_hidden_state
            encodings |= {i: hidden[n, : len(prompts[i])] for n, i in enumerate(batch)}
        return [encodings[index] for index in range(len(prompts))]

    def _fits(self, length: int, batch_length: int, batch: Sequence[int]) -> bool:
        if self._device == "cpu":
            return length == batch_length and len(batch) < 4
        return len(batch) < _GPU_BATCH
