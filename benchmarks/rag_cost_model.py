"""Fit the RAG lab's cost model on this hardware, and print it as settings to paste.

Each timing is one warmed-up, unbatched call: BM25, the reranker if it is on, then `generate()`.
On a CPU the clock is the process's own time on one thread, so other work does not count.
"""

import argparse
import time

import numpy as np
import torch
from scipy.optimize import nnls

from labkit.labs.rag.actions import RETRIEVALS
from labkit.labs.rag.pipeline import Pipeline
from labkit.labs.rag.questions import load_questions
from labkit.labs.rag.retrieval import Bm25, pool_passages
from labkit.labs.rag.settings import Settings

NAMES = (
    "cost_per_call",
    "cost_per_prompt_token",
    "cost_per_new_token",
    "cost_per_reranked_passage",
)


def answer(
    pipeline: Pipeline, question: str, top_k: int, rerank_on: bool, length: int
) -> list[int]:
    """Answer in `length` tokens, and return the amount of each thing that is charged for."""
    passages, _ = pipeline.index.search(question, top_k)
    if rerank_on:
        scores = pipeline.reranker.score([(question, passage) for passage in passages])
        passages = [passages[index] for index in np.argsort(-scores)]
    prompt = pipeline.reader.pack(question, [passage.text for passage in passages])
    model = pipeline.reader.model
    tokens = torch.tensor([prompt.tokens], device=model.device)
    written = model.generate(tokens, do_sample=False, min_new_tokens=length, max_new_tokens=length)
    return [1, len(prompt.tokens), len(written[0].tolist()) - 1, len(passages) * rerank_on]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="hotpotqa", help="hotpotqa, builtin or a file")
    parser.add_argument("--questions", type=int, default=8)
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    clock = time.perf_counter if device == "cuda" else time.process_time
    settings = Settings(dataset=options.dataset, sample=200, eval_episodes=2)
    questions = load_questions(settings).train
    pipeline = Pipeline(Bm25(pool_passages(questions, settings.passages)), settings, device)
    answer(pipeline, questions[-1].question, 20, True, 4)

    generator = np.random.default_rng(0)
    amounts, seconds = [], []
    for question in questions[: options.questions]:
        for retrieval in RETRIEVALS:
            # Real answers are nearly all short, which would leave their cost badly determined.
            length = int(generator.integers(2, 17))
            started = clock()
            amounts.append(answer(pipeline, question.question, *retrieval, length))
            seconds.append(clock() - started)

    costs, residual = nnls(np.array(amounts, dtype=float), np.array(seconds))
    explained = 1 - residual**2 / (np.var(seconds) * len(seconds))
    print(f"# {len(seconds)} calls on the {device}; R squared {explained:.2f}\nsettings:")
    for name, cost in zip(NAMES, costs, strict=True):
        print(f"  {name}: {np.format_float_positional(cost, 2, fractional=False, trim='0')}")


if __name__ == "__main__":
    main()
