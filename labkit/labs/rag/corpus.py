"""A run's questions, and the index over their pooled contexts."""

from labkit.labs.rag.embedding import stored_vectors
from labkit.labs.rag.passages import pool_passages
from labkit.labs.rag.questions import HUB_DATASET, QuestionSet, load_questions
from labkit.labs.rag.retrieval import Retriever, make_retriever
from labkit.runs import Run


def open_corpus(run: Run) -> tuple[QuestionSet, Retriever]:
    chosen = load_questions(run.settings)
    passages = pool_passages(chosen.all, run.settings.passages)
    run.describe(passages=len(passages))
    run.used_from_hub(HUB_DATASET, chosen.hub_revision)
    return chosen, make_retriever(passages, run.settings, run.device, stored_vectors(run.needs))
