"""A batch against one papermill process per run; planning; and reports over many runs.

Times are on the clock, so run it on an idle machine.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from labkit.studies.catalog import notebook_path

STUDY, ARM, JOBS = "stag_hunt/main", "nogoal", 2


def clocked(*commands: list[object], folder: str) -> float:
    def call(words: list[object]) -> None:
        command = [sys.executable, "-m", *map(str, words)]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    started = time.perf_counter()
    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(call, commands))
    return time.perf_counter() - started


def labkit(verb: str, seeds: int, *more: object) -> list[object]:
    listed = ",".join(map(str, range(seeds)))
    return ["labkit", verb, STUDY, "--scale", "smoke", "--seeds", listed, "--jobs", JOBS, *more]


def papermill(seed: int) -> list[object]:
    given = ["-p", "scale", "smoke", "-p", "seeds", seed, "-p", "arms", ARM, "-p", "out", "apart"]
    return ["papermill", notebook_path(STUDY), f"{seed}.ipynb", *given]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=32)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        clocked(labkit("run", 1, "--arms", ARM, "--out", "warm"), folder=folder)
        ours = clocked(labkit("run", runs, "--arms", ARM), folder=folder)
        theirs = clocked(*map(papermill, range(runs)), folder=folder)
        print(f"{runs} short runs on {JOBS} cores, with their report: {ours:.1f} s.")
        print(f"One papermill process each: {theirs:.1f} s, {theirs / ours:.1f} times as long.")

        clocked(labkit("run", 30), folder=folder)
        usual, many = (clocked(labkit("report", seeds), folder=folder) for seeds in (3, 30))
        print(
            f"A report over 9 runs: {usual:.1f} s. Over 90: {many:.1f} s, {many / usual:.1f} times."
        )
        print(f"A plan of 1,002 runs: {clocked(labkit('plan', 334), folder=folder):.1f} s.")


if __name__ == "__main__":
    main()
