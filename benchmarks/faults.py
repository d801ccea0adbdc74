"""Kill batches at random moments, and check that they end exactly as undisturbed ones do.

Each fault is SIGKILL to the batch and its workers, to the workers alone, or to the batch alone, or
SIGTERM. A third of the time the newest checkpoint is then cut in half, as a lost write leaves it.
"""

import argparse
import collections
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil

from labkit import Study

#: Each trains for a few seconds, and checkpoints after every update.
LABS = {
    "fish": (
        "ppo",
        {
            "curriculum": "8:12,12:12",
            "num_envs": 16,
            "episode_steps": 100,
            "eval_multi_episodes": 20,
            "multi_eval_probe_episodes": 4,
            "video_num_fish": 0,
        },
    ),
    "rag": ("ppo", {"sample": 6, "eval_episodes": 4, "total_timesteps": 6000}),
    "rv_filter": ("filter", {"total_training_steps": 30, "val_problems": 32}),
    "stag_hunt": ("goal8", {"total_timesteps": 80_000, "prior_batches": 50, "eval_episodes": 200}),
}
FAULTS = ("kill all", "kill workers", "kill batch", "terminate")


def start(params: Path, out: Path) -> subprocess.Popen[bytes]:
    script = "import sys, labkit; labkit.Study(params=sys.argv[1], out=sys.argv[2]).run(jobs=1)"
    return subprocess.Popen([sys.executable, "-c", script, params, out], stderr=subprocess.DEVNULL)


def attempts(out: Path) -> int:
    records = (file.read_text(encoding="utf-8") for file in out.glob("runs/*/*/run.json"))
    return sum(json.loads(record)["attempts"] for record in records)


def strike(params: Path, out: Path, generator: random.Random) -> str | None:
    """Returns the fault, or None if the batch finished first."""
    before, batch = attempts(out), start(params, out)
    while attempts(out) == before and batch.poll() is None:
        time.sleep(0.02)
    with contextlib.suppress(subprocess.TimeoutExpired):
        batch.wait(generator.uniform(0, 7))
        return None
    fault, workers = generator.choice(FAULTS), psutil.Process(batch.pid).children(recursive=True)
    for process in {"kill all": [batch, *workers], "kill workers": workers}.get(fault, [batch]):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM if fault == "terminate" else signal.SIGKILL)
    batch.wait()
    if alive := [p for p in psutil.wait_procs(workers, 30)[1] if p.status() != "zombie"]:
        raise SystemExit(f"After '{fault}', these outlived the batch: {alive}")
    (run,) = Study(params=params, out=out).results().runs
    saved = sorted(run.path.glob("checkpoints/*.pt"))
    if saved and run.state != "done" and generator.random() < 1 / 3:
        saved[-1].write_bytes(saved[-1].read_bytes()[: saved[-1].stat().st_size // 2])
        return f"{fault}, cut checkpoint"
    return fault


def numbers(params: Path, out: Path) -> list[object]:
    """Every log and metric, clock times aside."""
    results = Study(params=params, out=out).results()
    runs = [*results.runs, *(run for _, run in results.prerequisites)]
    tables = [run.table(log) for run in runs for log in run.record["logs"]]
    tables += [pd.DataFrame([run.metrics]) for run in runs]
    return [results.state, *(t[[n for n in t if "seconds" not in n]].to_csv() for t in tables)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator, struck, different = random.Random(options.seed), collections.Counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        for number, (lab, (arm, settings)) in enumerate(LABS.items(), start=1):
            params, whole = Path(scratch, f"{lab}.yaml"), Path(scratch, lab)
            study = {"study": f"{lab}/main", "arms": [arm], "seeds": [0]}
            params.write_text(
                json.dumps(study | {"settings": settings | {"checkpoint_seconds": 0}})
            )
            start(params, whole).wait()
            while struck.total() < options.faults * number / len(LABS):
                out, count = Path(tempfile.mkdtemp(dir=scratch)), 0
                while struck.total() < options.faults * number / len(LABS) and (
                    fault := strike(params, out, generator)
                ):
                    struck[fault] += 1
                    count += 1
                start(params, out).wait()
                ours = numbers(params, out)
                same = ours == numbers(params, whole) and ours[0] == "done"
                different += not same
                print(f"{lab}: {count} faults, {'the same' if same else 'DIFFERENT'}", flush=True)
    print(f"{struck.total()} faults: {dict(struck)}. Runs that differ: {different}.")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
