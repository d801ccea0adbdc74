"""The prerequisite run of an observation that the outcomes don't hold."""

import json

from labkit.labs.rag.corpus import open_corpus
from labkit.labs.rag.observation import Observer
from labkit.runs import Run

_BATCH = 16


def build_features(run: Run) -> dict[str, float]:
    chosen, index = open_corpus(run)
    questions = [question.question for question in chosen.all]
    observe = Observer(run.settings.observation, run.settings, run.device)
    for start in range(run.resume(), len(questions), _BATCH):
        rows = observe(questions[start : start + _BATCH], index)
        for step, row in enumerate(rows, start + 1):
            run.log_to("features", step, observation=json.dumps(row.round(6).tolist()))
        run.checkpoint(start + len(rows), len(questions))
    return {"questions": len(questions)}
