"""The prerequisite run: the reader's answers to every question under every action, stored once."""

import queue
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from labkit import hub
from labkit.datasets.hotpotqa import Question
from labkit.labs.rag.corpus import open_corpus
from labkit.labs.rag.pipeline import Pipeline
from labkit.labs.rag.settings import Settings
from labkit.runs import Run

_BATCH_QUESTIONS = {"cpu": 4, "cuda": 16}
_MOST_PIPELINES = 8  # each holds its own copy of the models


def build_outcomes(run: Run) -> dict[str, float]:
    settings: Settings = run.settings
    chosen, index = open_corpus(run)
    questions = chosen.all
    for warning in chosen.warnings():
        run.warn(warning)
    for role in ("reader", "reranker"):
        if name := getattr(settings, role):
            run.used_from_hub(name, hub.revision(hub.model_folder(name, role)))

    device = run.device
    print(f"Reading {len(questions)} questions on the {device}.")
    # Batches are the same however many pipelines share them out, and so are the answers.
    size = _BATCH_QUESTIONS[device]
    spare = min(run.cores // settings.threads, _MOST_PIPELINES, len(questions) // (4 * size))
    pipelines = max(spare, 1) if device == "cpu" else 1
    idle: queue.SimpleQueue[Pipeline] = queue.SimpleQueue()
    for _ in range(pipelines):
        idle.put(Pipeline(settings, device))

    def read(batch: Sequence[Question]) -> list[dict[str, Any]]:
        pipeline, started = idle.get(), time.perf_counter()
        try:
            rows = pipeline.outcomes(batch, index)
        finally:
            idle.put(pipeline)
        seconds = round((time.perf_counter() - started) / len(batch), 3)
        return [
            {"id": q.id, "question": q.question, "gold": q.answer, **row, "real_seconds": seconds}
            for q, row in zip(batch, rows, strict=True)
        ]

    done = run.resume()
    run.checkpoint(done, len(questions))
    batches = [questions[start : start + size] for start in range(done, len(questions), size)]
    pool = ThreadPoolExecutor(pipelines)
    try:
        for rows in pool.map(read, batches):
            for row in rows:
                done += 1
                run.log_to("outcomes", done, held_out=done > len(chosen.train), **row)
            run.checkpoint(done, len(questions))
    finally:
        pool.shutdown(cancel_futures=True)
    return {"questions": len(questions)}
