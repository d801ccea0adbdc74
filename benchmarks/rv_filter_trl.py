"""One GRPO step, here and in TRL's GRPOTrainer. Needs `pip install trl`.

Both get the same model, LoRA, prompts and reply length, float32 and one thread, with no KL term and
no filter. Each runs in a process of its own, one after another, and the clock is its CPU time.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from rv_filter_workload import noise_reward, stepper
from transformers import AutoTokenizer, TrainerCallback

from labkit import hub
from labkit.datasets.countdown import generated_puzzle
from labkit.labs.rv_filter.settings import Settings

GROUPS, REPLY_TOKENS = 2, 16
RULES = (
    "Write an expression that equals the target and uses each number exactly once, with plus, "
    "minus, times, divide and brackets. Think briefly before you answer."
)


def prompts(folder: str, steps: int) -> list[str]:
    tokenizer, generator = AutoTokenizer.from_pretrained(folder), random.Random(0)
    texts = []
    for _ in range(steps * GROUPS):
        puzzle = generated_puzzle(generator)
        question = (
            f"Numbers: {', '.join(map(str, puzzle.nums))}. Target: {puzzle.target}. Show your "
            "reasoning in one sentence, and then give the expression alone on a new line. "
            "Do not repeat the target after it, please."
        )
        messages = [{"role": "system", "content": RULES}, {"role": "user", "content": question}]
        texts.append(
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )
    return texts


def time_labkit(folder: str, steps: int, group_size: int) -> list[float]:
    settings = Settings(
        model=folder,
        task="countdown",
        algorithm="grpo",
        env_groups=GROUPS,
        group_size=group_size,
        max_reply_tokens=REPLY_TOKENS,
        entropy_coeff=0,
    )
    step, tokenizer = stepper(settings, "cpu"), AutoTokenizer.from_pretrained(folder)
    texts, seconds = prompts(folder, steps), []
    for start in range(0, len(texts), GROUPS):
        started = time.process_time()
        step([[tokenizer.encode(text)] for text in texts[start : start + GROUPS]])
        seconds.append(time.process_time() - started)
    return seconds


def time_trl(folder: str, steps: int, group_size: int, micro_batch: int) -> list[float]:
    import datasets
    import peft
    import trl

    marks: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            marks.append(time.process_time())

        on_step_end = on_step_begin

    with tempfile.TemporaryDirectory() as out:
        config = trl.GRPOConfig(
            out,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=GROUPS * group_size // micro_batch,
            num_generations=group_size,
            max_completion_length=REPLY_TOKENS,
            generation_kwargs={"min_new_tokens": REPLY_TOKENS},
            beta=0.0,
            loss_type="grpo",
            learning_rate=1e-5,
            max_steps=steps,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
        )
        trl.GRPOTrainer(
            folder,
            lambda completions, **_: [noise_reward(text) for text in completions],
            args=config,
            train_dataset=datasets.Dataset.from_dict({"prompt": prompts(folder, steps)}),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=[Clock()],
        ).train()
    return [end - start for start, end in zip(marks[::2], marks[1::2], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--group-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one to warm up")
    parser.add_argument("--micro-batches", type=int, nargs="*", default=[16, 4, 2], help="TRL's")
    parser.add_argument("--only", type=int, help="time one micro-batch of TRL's, or 0 for labkit")
    options = parser.parse_args()
    folder, steps = str(hub.model_folder(options.model, "--model")), options.steps + 1
    size = options.group_size
    if options.only is not None:
        torch.set_num_threads(1)
        times = (
            time_trl(folder, steps, size, options.only)
            if options.only
            else time_labkit(folder, steps, size)
        )
        print(json.dumps([times[1:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))
        return

    lengths = map(len, AutoTokenizer.from_pretrained(folder)(prompts(folder, steps)).input_ids)
    print(f"{GROUPS} x {size} episodes: {statistics.mean(lengths):.0f} + {REPLY_TOKENS} tokens")
    ours = None
    for only in [0, *options.micro_batches]:
        command = [sys.executable, *sys.argv, "--only", str(only)]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        times, peak = json.loads(printed.splitlines()[-1])
        median = statistics.median(times)
        ours = ours or median
        print(
            f"{f'TRL, micro-batch {only}' if only else 'labkit':20} {median:5.1f} s a step "
            f"({min(times):.1f} to {max(times):.1f}), {median / ours:4.1f} x labkit's, "
            f"peak {peak:.1f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
