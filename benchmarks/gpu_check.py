"""Check on a real GPU that labkit's training is right, and only then time it: `make gpu-check`.

It downloads nothing. Weights are random at Qwen2.5's shapes, and prompts are token ids. Each result
is printed and appended to a file as it comes. Without a GPU it runs a tiny shape on the CPU, which
shows only that the script works.
"""

import argparse
import contextlib
import functools
import gc
import importlib.metadata
import importlib.util
import io
import json
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from gpu_check_reader import check_reader, save_reader, time_reader
from rv_filter_workload import Problem, Workload
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM, Qwen2Config

from labkit.envs.bm25 import import_bm25s
from labkit.labs.rv_filter import agent, sampling, slots
from labkit.labs.rv_filter.batching import TokenBatch
from labkit.labs.rv_filter.dialogue import Episode, Segment
from labkit.labs.rv_filter.resources import least_bytes, model_shape
from labkit.labs.rv_filter.settings import Settings

KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size"),
)
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 1024),
    "0.5B": (896, 4864, 24, 14, 2, 151_936),
    "1.5B": (1536, 8960, 28, 12, 2, 151_936),
    "3B": (2048, 11_008, 36, 16, 2, 151_936),
}
GIB = 2**30
Result = dict[str, Any]


class Bench:
    """A random model in a folder, and workloads of it on one device."""

    def __init__(self, size: str, folder: str, device: str) -> None:
        self.size, self.folder, self.device = size, folder, device
        config = Qwen2Config(**dict(zip(KEYS, SHAPES[size], strict=True)), tie_word_embeddings=True)
        torch.manual_seed(0)
        with torch.device(device), torch.no_grad():
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            # One direction tells even tokens from odd ones, so that the reward can be learned.
            embeddings = model.get_input_embeddings().weight
            direction = torch.randn(config.hidden_size) * 0.2 / config.hidden_size**0.5
            embeddings[::2] += direction
            embeddings[1::2] -= direction
        model.save_pretrained(folder)

    def workload(self, precision: str, trained: bool = True, **changes: Any) -> Workload:
        """With `trained`, the adapter is random, where a new one would change nothing."""
        small = {"env_groups": 4, "group_size": 8, "max_turns": 2, "max_reply_tokens": 8}
        changes = small | {"algorithm": "grpo", "learning_rate": 3e-4} | changes
        settings = Settings(model=self.folder, precision=precision, **changes)
        # A random model never stops, so a reply ends at a token chosen for its typical length.
        period = settings.max_reply_tokens | 1
        workload = Workload(settings, self.device, even_share, lambda r: r[-1] % period == 0)
        generator = torch.Generator().manual_seed(0)
        for name, weight in workload.networks.actor.trained.items():
            if trained or "lora_A" in name:
                weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.01)
        return workload


def even_share(tokens: Sequence[int]) -> float:
    return float(np.mean([token % 2 == 0 for token in tokens]))


def make_problems(settings: Settings, rules: int = 24, state: int = 40) -> list[Problem]:
    rng, shape = np.random.default_rng(0), (settings.env_groups, settings.max_turns, state)
    shared = rng.integers(1000, size=rules).tolist()
    return [[shared + first, *later] for first, *later in rng.integers(1000, size=shape).tolist()]


def play(workload: Workload, seed: int = 0) -> list[Episode]:
    return workload.rollout(make_problems(workload.settings), seed)


def tokens_of(episodes: Sequence[Episode]) -> list[list[Segment]]:
    return [episode.segments for episode in episodes]


# Checks. Each returns what it measured, and under "ok" whether that is right.


def check_log_probs(bench: Bench, precision: str, **changes: Any) -> Result:
    """The update must give sampled tokens the probabilities that they were sampled with."""
    workload, choose = (
        bench.workload(precision, rollout_batch_size=12, **changes),
        sampling.choose_tokens,
    )

    def with_log_probs(network: Any, temperature: float, hidden: Tensor, draws: Tensor) -> Tensor:
        tokens = choose(network, temperature, hidden, draws)[0]
        log_probs = network.output(hidden).log_softmax(-1).gather(1, tokens.long()[:, None])
        return torch.stack([tokens, log_probs[:, 0]])

    # The log-probabilities take the entropies' place, and so are summed for each episode.
    with mock.patch.object(sampling, "choose_tokens", with_log_probs):
        episodes = play(workload)
    sampled, counts = np.array([(e.summed_entropy, e.length) for e in episodes]).T

    def error(segments: Sequence[Sequence[Segment]]) -> float:
        actor = workload.networks.actor
        table = TokenBatch(segments, actor.device).table(actor, lambda b: b.log_probs(1.0)[0], 4096)
        return float(np.sqrt(np.mean((table.sum(1).cpu().numpy() - sampled) ** 2 / counts)))

    # With its first prompt reversed, an episode shows the error that a wrong cache would give.
    wrong = [
        [Segment(s.tokens[s.sampled[0] - 1 :: -1] + s.tokens[s.sampled[0] :], s.sampled)]
        for (s,) in tokens_of(episodes)
    ]
    found, control = error(tokens_of(episodes)), error(wrong)
    return {"ok": found < min(0.05, control / 4), "nats": found, "nats_in_wrong_context": control}


def check_gradient(bench: Bench, precision: str) -> Result:
    """The gradient must be close to float32's, on the same episodes."""
    gradients, episodes = [], None

    def keep(adam: Any, *_: Any) -> None:
        gradients.append(torch.cat([p.grad.flatten() for p in adam.param_groups[0]["params"]]))

    for each in (precision, "float32"):
        workload = bench.workload(each, grad_clip=1e9)
        episodes = episodes or play(workload)
        with register_optimizer_step_pre_hook(keep):
            workload.update(episodes)
    error = ((gradients[0] - gradients[1]).norm() / gradients[1].norm()).item()
    return {"ok": error < 0.15, "relative_error": error}


def check_learning(bench: Bench, precision: str, **changes: Any) -> Result:
    """The share of even tokens must rise, with at most one update skipped."""
    rate = 1e-2 if bench.size == "tiny" else 1e-3
    workload, rewards = bench.workload(precision, False, learning_rate=rate, **changes), []
    for step in range(10):
        episodes = play(workload, step)
        rewards.append(round(float(np.mean([episode.reward for episode in episodes])), 3))
        skipped = workload.update(episodes).get("actor_skipped_updates", 0)
    rise = float(np.mean(rewards[-3:]) - np.mean(rewards[:2]))
    return {"ok": rise > 0.1 and skipped <= 1, "rewards": rewards, "skipped_updates": skipped}


def check_resume(bench: Bench, precision: str) -> Result:
    """A checkpoint of PPO must go on with the same tokens, and train in the other precision."""
    first, file = bench.workload(precision, algorithm="ppo"), io.BytesIO()
    first.update(play(first))
    torch.save({role: each.state_dict() for role, each in first.learner.optimizers.items()}, file)
    expected, result = tokens_of(play(first, 1)), {}
    for each in ("float16", "bfloat16"):
        resumed = bench.workload(each, False, algorithm="ppo")
        saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        for role, optimizer in resumed.learner.optimizers.items():
            optimizer.load_state_dict(saved[role])
        episodes = play(resumed, 1)
        if each == precision:
            result["same_tokens"] = tokens_of(episodes) == expected
        result[f"trains_in_{each}"] = bool(np.isfinite([*resumed.update(episodes).values()]).all())
    return {"ok": all(result.values()), **result}


def check_graphs(bench: Bench, precision: str) -> Result:
    """Graphs must give the eager tokens, before and after an update that changes them."""
    workload, found = bench.workload(precision, learning_rate=3e-3, rollout_batch_size=12), []
    graphs, result = workload.collector.graphs, {}
    for moment in ("before", "after"):
        graphs.enabled = False
        episodes = play(workload)
        found.append(tokens_of(episodes))
        graphs.enabled = True
        result[f"same_{moment}_update"] = tokens_of(play(workload)) == found[-1]
        result["captured"] = graphs.enabled
        workload.update(episodes)
    return {"ok": all(result.values()) and found[0] != found[1], **result}


def check_long_context(bench: Bench) -> Result:
    """As on a T4, memory must stay well below that of one layer's whole attention matrix."""
    result = {}
    with as_on_a_t4():
        for length in (4096, 8192):
            workload = bench.workload("float16", env_groups=1, max_turns=1, max_model_len=9000)
            before = reset_peak_memory()
            workload.update(workload.rollout(make_problems(workload.settings, length), 0)[:1])
            result[f"gib_at_{length}"] = (torch.cuda.max_memory_allocated() - before) / GIB
    quadratic = SHAPES[bench.size][3] * length**2 * 4 / GIB
    return {"ok": result[f"gib_at_{length}"] < quadratic, **result, "gib_if_quadratic": quadratic}


def check_search_leaves_the_gpu_alone(device: str) -> Result:
    """bm25s must not start JAX, which would reserve most of the GPU."""
    free = (lambda: torch.cuda.mem_get_info()[0]) if device == "cuda" else (lambda: 0)
    before, had_jax = free(), "jax" in sys.modules
    import_bm25s()
    lost, has_jax = (before - free()) / GIB, "jax" in sys.modules and not had_jax
    return {"ok": lost < 1 and not has_jax, "gib_lost": lost, "jax_imported": has_jax}


def checks(bench: Bench) -> Iterator[tuple[str, Callable[[], Result]]]:
    on_gpu = bench.device == "cuda"
    yield "search", functools.partial(check_search_leaves_the_gpu_alone, bench.device)
    for precision in ("float16", "bfloat16"):
        own = [check_log_probs, check_gradient, check_learning, check_resume]
        for check in [*own, check_graphs] if on_gpu else own:
            name = check.__name__.removeprefix("check_")
            yield f"{name}, {precision}", functools.partial(check, bench, precision)
    if on_gpu:
        yield "long context", functools.partial(check_long_context, bench)
    if on_gpu and importlib.util.find_spec("bitsandbytes"):
        for check in (check_log_probs, check_learning):
            name = check.__name__.removeprefix("check_")
            yield f"{name}, 4 bits", functools.partial(check, bench, "float16", load_in_4bit=True)


# Timings


@contextlib.contextmanager
def as_on_a_t4() -> Iterator[None]:
    """Cap memory at 15 GiB, and use a T4's attention kernels. Times say nothing of a T4's."""
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(15 * GIB / total, 1.0))
    try:
        with (
            sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
            mock.patch.object(agent, "lacks_flash_attention", return_value=True),
        ):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def reset_peak_memory() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def time_step(bench: Bench, precision: str, **changes: Any) -> Result:
    """Time one step of 8 groups and 5 turns with Sokoban's prompt lengths, after a warm-up."""
    on_gpu = bench.device == "cuda"
    sizes = {"env_groups": 8, "max_turns": 5, "max_reply_tokens": 64} if on_gpu else {}
    workload = bench.workload(precision, **sizes | changes)
    problems, step = make_problems(workload.settings, 82, 129), slots.Slots.step
    workload.update(workload.rollout(problems[:1], 0))
    result = {"prefill_seconds": 0.0, "decode_seconds": 0.0, "decode_passes": 0}

    def timed_step(cache: Any, contexts: Sequence[Any], draws: Any) -> Any:
        is_decode = all(len(context.tokens) - context.read == 1 for context in contexts)
        started = time.perf_counter()
        chosen = step(cache, contexts, draws)  # It ends by waiting for the device.
        result["decode_seconds" if is_decode else "prefill_seconds"] += (
            time.perf_counter() - started
        )
        result["decode_passes"] += is_decode
        return chosen

    if on_gpu:
        reset_peak_memory()
        torch.cuda.synchronize()
    with mock.patch.object(slots.Slots, "step", timed_step):
        episodes = workload.rollout(problems, 0)
    started = time.perf_counter()
    workload.update(episodes)
    if on_gpu:
        torch.cuda.synchronize()
        result["peak_gib"] = torch.cuda.max_memory_allocated() / GIB
    result["update_seconds"] = time.perf_counter() - started
    shape = model_shape(Path(bench.folder) / "config.json", bench.size)
    return result | {"least_gib": least_bytes(shape, workload.settings, on_gpu) / GIB}


def timings(bench: Bench, is_first: bool) -> Iterator[tuple[str, Callable[[], Result]]]:
    """The smallest model takes a step of the scale colab, and larger ones a step of full."""
    full = {"algorithm": "ppo", "group_size": 16, "max_reply_tokens": 100}
    step = functools.partial(time_step, bench, **{} if is_first else full)
    yield f"step, {bench.size}", functools.partial(step, "auto")
    if bench.device == "cuda" and is_first:
        yield f"step, {bench.size}, eager", functools.partial(step, "auto", cuda_graphs=False)
    if bench.device == "cuda":
        yield f"step, {bench.size}, as on a T4", as_on_a_t4()(functools.partial(step, "float16"))


class Deadline(BaseException):
    """The time is up. No check's handler of errors catches it."""


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = ["0.5B", "3B"] if device == "cuda" else ["tiny"]
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=sizes)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.jsonl"))
    parser.add_argument("--seconds", type=int, default=480, help="The script stops after this.")
    options = parser.parse_args()

    def record(name: str, result: Result) -> None:
        line = json.dumps({"name": name} | result)
        print(line, flush=True)
        with options.out.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def attempt(name: str, measure: Callable[[], Result]) -> bool:
        try:
            result = measure()
        except Exception as error:
            traceback.print_exc()
            result = {"ok": False, "error": repr(error)}
        record(name, result)
        gc.collect()
        return result.get("ok", True)

    def stop(*_: Any) -> None:
        raise Deadline

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(options.seconds)
    versions = {
        name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft")
    }
    card = torch.cuda.get_device_name() if device == "cuda" else "none, so this is a dry run"
    record("machine", {"gpu": card, "python": sys.version.split()[0], **versions})
    passed: list[bool] = []
    checks_finished = False
    try:
        with tempfile.TemporaryDirectory() as folder:
            save_reader(folder, device)
            passed.append(attempt("reader", functools.partial(check_reader, folder, device)))
            if all(passed):
                passed.append(attempt("answers", functools.partial(time_reader, folder, device)))
        for size in options.sizes:
            with tempfile.TemporaryDirectory() as folder:
                bench, is_first = Bench(size, folder, device), not checks_finished
                if is_first:
                    passed += [attempt(*check) for check in checks(bench)]
                    checks_finished = True
                if not all(passed):
                    print("A check failed, so nothing more is timed.")
                    break
                passed += [attempt(*timing) for timing in timings(bench, is_first)]
    except Deadline:
        record("deadline", {"checks_finished": checks_finished})
    signal.alarm(0)
    return 0 if checks_finished and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
