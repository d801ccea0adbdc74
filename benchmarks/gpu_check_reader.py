"""The reader's part of `make gpu-check`, with random weights at flan-t5-small's shape."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

from labkit.envs.rag.reader import Prompt, Reader, load_reader

SHAPES = {"cpu": (64, 128, 2, 4, 1024), "cuda": (512, 1024, 8, 6, 32_128)}
NEW_TOKENS = 8  # A random model never stops, and real answers are about this long at most.


def save_reader(folder: str, device: str) -> None:
    """Save a T5 model whose tokenizer spells each token as its number."""
    keys = ("d_model", "d_ff", "num_layers", "num_heads", "vocab_size")
    shape: dict[str, Any] = dict(zip(keys, SHAPES[device], strict=True))
    config = T5Config(**shape, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
    torch.manual_seed(0)
    model = T5ForConditionalGeneration(config)
    for block in model.decoder.block:
        # As it starts, the model would repeat its last token whatever the prompt says.
        block.layer[1].EncDecAttention.o.weight.data *= 30
    model.save_pretrained(folder)
    words = models.WordLevel({str(n): n for n in range(config.vocab_size)}, "2")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0")
    tokenizer.save_pretrained(folder)


def make_prompts(count: int) -> list[Prompt]:
    """Return prompts as long as those that hold a pair of HotpotQA's paragraphs."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(150, 450, size=count)
    return [Prompt(tuple(rng.integers(3, 1000, size=n).tolist()), 2, False) for n in lengths]


def stock_answers(reader: Reader, prompts: Sequence[Prompt], size: int) -> list[str]:
    """Answer greedily with transformers' own `generate()`, in batches of `size`."""
    answers = []
    for start in range(0, len(prompts), size):
        tokens = {"input_ids": [list(prompt.tokens) for prompt in prompts[start : start + size]]}
        inputs = reader.tokenizer.pad(tokens, return_tensors="pt").to(reader.device)
        written = reader.model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        answers += reader.tokenizer.batch_decode(written, skip_special_tokens=True)
    return answers


def check_reader(folder: str, device: str) -> dict[str, Any]:
    """Greedy answers must be `generate()`'s, and sampled ones must be those that a CPU gives."""
    prompts = make_prompts(40)
    ours, on_cpu = (load_reader(folder, d, max_new_tokens=NEW_TOKENS) for d in (device, "cpu"))
    found, expected = (np.array(each.answer(prompts, [0.0, 1.0])) for each in (ours, on_cpu))
    greedy = [answer.text for answer in found[:, 0]]
    shares = {
        "same_as_generate": np.mean(np.equal(greedy, stock_answers(ours, prompts, 1))).item(),
        "same_as_on_a_cpu": np.mean(found == expected).item(),
    }
    distinct = len(set(greedy)) / len(greedy)  # Answers that ignored the prompt would hide a fault.
    return {"ok": min(shares.values()) >= 0.9 and distinct > 0.5, **shares, "distinct": distinct}


def time_reader(folder: str, device: str) -> dict[str, Any]:
    """Return the milliseconds for each greedy answer, after a warm-up."""
    prompts = make_prompts(256 if device == "cuda" else 8)

    def milliseconds(work: Callable[..., Any], *arguments: Any) -> float:
        work(*arguments)
        started = time.perf_counter()
        work(*arguments)  # It ends by reading the answers back from the device.
        return 1000 * (time.perf_counter() - started) / len(prompts)

    result = {}
    for precision in ("float32", "bfloat16"):
        reader = load_reader(folder, device, max_new_tokens=NEW_TOKENS, precision=precision)
        result[f"labkit_ms_{precision}"] = milliseconds(reader.answer, prompts)
        for size in (32, 256):
            name = f"generate_{size}_ms_{precision}"
            result[name] = milliseconds(stock_answers, reader, prompts, size)
    return result
