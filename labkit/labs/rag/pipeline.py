"""Retrieving, reranking and reading, and the runs that store the outcomes and the embeddings.

An outcomes run takes up to hours, and any edit to this file or to what it imports makes it stale.
So it imports nothing of the reward, the observations or the learners.
"""

import json
import queue
import re
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from labkit.datasets.hotpotqa import Question
from labkit.envs.rag.prompts import TEMPLATES
from labkit.envs.rag.reader import Answer, Prompt, load_reader
from labkit.envs.rag.retrieval import (
    MAX_PAIR_TOKENS,
    Bm25,
    Dense,
    Embedder,
    Hybrid,
    Passage,
    RankBm25,
    Reranker,
    Retriever,
    SearchResults,
    as_passages,
    search_twice,
    search_words,
)
from labkit.files import file_digest
from labkit.labs.rag.questions import QuestionSet, load_questions
from labkit.labs.rag.settings import Action, Settings
from labkit.runs import Run, load_hook

#: Observations look at this many passages of a search, whatever the actions retrieve.
SEARCH_DEPTH = 50
_QUESTIONS_PER_BATCH = {"cpu": 4, "cuda": 16}
_MAX_PIPELINES = 8  # Each holds its own copy of the models.
_PASSAGES_PER_CHUNK = 1024
_YES_NO_OPENERS = frozenset("is are was were do does did has have had can could will would".split())
_FLAGGED_WORDS = ("or", "both", "who", "what", "which", "when", "where", "how")


def store_outcomes(run: Run) -> dict[str, float]:
    """Answer every question under every action, and log one row for each question."""
    settings: Settings = run.settings
    question_set, retriever = open_corpus(run)
    questions, device = question_set.all, run.device
    for warning in question_set.warnings():
        run.warn(warning)

    # Idle cores each get a pipeline. The batches are the same however many share them out, and so
    # are the answers. A user's own retriever or reader may not be safe to call from two threads.
    size, workers = _QUESTIONS_PER_BATCH[device], 1
    if device == "cpu" and not (settings.retriever_function or settings.reader_function):
        idle_cores = run.cores // settings.threads
        workers = max(min(idle_cores, _MAX_PIPELINES, len(questions) // (4 * size)), 1)
    idle: queue.SimpleQueue[Pipeline] = queue.SimpleQueue()
    for _ in range(workers):
        idle.put(Pipeline(settings, device))

    def read(batch: Sequence[Question]) -> list[dict[str, Any]]:
        pipeline, started = idle.get(), time.perf_counter()
        try:
            rows = pipeline.outcomes(batch, retriever)
        finally:
            idle.put(pipeline)
        seconds = round((time.perf_counter() - started) / len(batch), 3)
        return [row | {"real_seconds": seconds} for row in rows]

    print(f"Reading {len(questions)} questions on the {device}.")
    done = run.resume()
    run.checkpoint(done, len(questions))
    batches = [questions[start : start + size] for start in range(done, len(questions), size)]
    pool = ThreadPoolExecutor(workers)
    try:
        # One pipeline stays in this thread, where a debugger can reach a user's own code.
        for rows in pool.map(read, batches) if workers > 1 else map(read, batches):
            for row in rows:
                done += 1
                run.log_to("outcomes", done, held_out=done > len(question_set.train), **row)
            run.checkpoint(done, len(questions))
    finally:
        pool.shutdown(cancel_futures=True)
    _warn_of_cuts(run)
    return {"questions": len(questions)}


def _warn_of_cuts(run: Run) -> None:
    """Tell the report's reader about any text that the reranker or the reader never saw."""
    table = run.stored().table("outcomes")
    if "reranker_cut" in table and (cut := int(table["reranker_cut"].sum())):
        run.warn(
            f"{cut:,} retrieved passages, with their question, were longer than the "
            f"{MAX_PAIR_TOKENS} tokens that the reranker reads, and were cut."
        )
    prompts = zip(table["passages_read"], table["was_cut"], strict=True)
    if unread := sum(not any(json.loads(n)) and any(json.loads(cut)) for n, cut in prompts):
        run.warn(
            f"{unread:,} of {len(table):,} questions left no room in the prompt for any passage. "
            "Raise max_prompt_tokens."
        )


def store_embeddings(run: Run) -> dict[str, float]:
    """Embed the corpus a chunk at a time, and keep each chunk in a file of its own."""
    settings: Settings = run.settings
    texts = [p.text for p in pool_passages(load_questions(settings).all, settings.passages)]
    embedder = Embedder(settings.embedder, run.device)
    digests: dict[str, str] = {}
    done = run.resume(digests=digests)
    for start in range(0, len(texts), _PASSAGES_PER_CHUNK):
        name, end = f"vectors/{start:09d}.npy", min(start + _PASSAGES_PER_CHUNK, len(texts))
        # A chunk from before the checkpoint is embedded again if its file is lost or damaged.
        file = run.path / name
        if not (file.is_file() and file_digest(file) == digests.get(name)):
            with run.writing(name) as path:
                np.save(path, embedder.embed_passages(texts[start:end]))
            digests[name] = file_digest(file)
        if end > done:
            run.log_to("chunks", end, file=name, cut=embedder.count_cut(texts[start:end]))
            run.checkpoint(end, len(texts))
    if cut := int(run.stored().table("chunks").get("cut", np.zeros(1)).sum()):
        run.warn(embedder.cut_warning(cut, len(texts)))
    return {"passages_embedded": len(texts)}


def pool_passages(questions: Iterable[Question], unit: str) -> list[Passage]:
    """Pool the contexts of all the questions into one corpus of sentences or paragraphs."""
    return as_passages((p for question in questions for p in question.context), unit)


def open_corpus(run: Run) -> tuple[QuestionSet, Retriever]:
    """Load a run's questions, and build the retriever over their pooled contexts."""
    question_set = load_questions(run.settings)
    passages = pool_passages(question_set.all, run.settings.passages)
    run.describe(passages=len(passages))
    vectors = None
    if stored := run.needs.get("embeddings"):
        vectors = np.concatenate([np.load(stored.path / f) for f in stored.table("chunks")["file"]])
    return question_set, make_retriever(passages, run.settings, run.device, vectors)


def default_retriever(passages: Sequence[Passage]) -> Retriever:
    """Search with BM25. This is the default `retriever_function`."""
    return Bm25(passages)


def default_reader(
    device: str,
    *,
    reader: str,
    reader_precision: str,
    prompt: str,
    prompt_template: str | None,
    max_prompt_tokens: int,
    max_new_tokens: int,
) -> Any:
    """Load the model that the settings name. This is the default `reader_function`."""
    template = prompt_template or TEMPLATES[prompt]
    return load_reader(
        reader, device, template, max_prompt_tokens, max_new_tokens, reader_precision
    )


def make_retriever(
    passages: Sequence[Passage], settings: Settings, device: str, vectors: np.ndarray | None = None
) -> Retriever:
    """Build the settings' retriever. `vectors` are the passages' embeddings, if they are stored."""
    if settings.retriever_function or settings.retriever == "bm25":
        return CheckedRetriever(settings, passages)
    if settings.retriever == "rank_bm25":
        return RankBm25(passages)
    dense = Dense(passages, Embedder(settings.embedder, device), vectors)
    return dense if settings.retriever == "dense" else Hybrid(Bm25(passages), dense)


class CheckedRetriever:
    """The object that `retriever_function` returns, with each result checked."""

    def __init__(self, settings: Settings, passages: Sequence[Passage]) -> None:
        self._hook = load_hook(settings, "retriever_function", default=default_retriever)
        self.inner = self._hook(list(passages))
        _require_methods(self._hook, self.inner, "search")

    def search(self, query: str, count: int) -> SearchResults:
        match self.inner.search(query, count):
            case (list() | tuple() as found, scores) if all(isinstance(p, Passage) for p in found):
                scores = self._hook.check(np.asarray(scores), (len(found),))
                return SearchResults(list(found[:count]), scores[:count])
        self._hook.fail(
            "search must return a list of the passages that it was given, and their scores"
        )


class CheckedReader:
    """The object that `reader_function` returns, with each result checked."""

    def __init__(self, settings: Settings, device: str) -> None:
        self._hook = load_hook(settings, "reader_function", default=default_reader)
        self.inner = self._hook(device)
        _require_methods(self._hook, self.inner, "pack", "answer")

    def pack(self, question: str, passages: Sequence[Passage]) -> Prompt:
        prompt = self.inner.pack(question, [passage.text for passage in passages])
        if not (isinstance(prompt, Prompt) and isinstance(prompt.tokens, tuple)):
            self._hook.fail("pack must return a Prompt, whose tokens are a tuple")
        return prompt

    def answer(self, prompts: list[Prompt], temperatures: list[float]) -> list[list[Answer]]:
        answers = self.inner.answer(prompts, temperatures)
        table = np.array(answers, dtype=object)
        if table.shape != (len(prompts), len(temperatures)) or not all(
            isinstance(answer, Answer) and isinstance(answer.text, str) for answer in table.flat
        ):
            self._hook.fail("answer must return an Answer for each prompt and each temperature")
        self._hook.check(np.array([answer.new_tokens for answer in table.flat]), (table.size,))
        return answers

    def generate(self, prompt: Prompt, temperature: float) -> Answer:
        """Return one answer, from the reader's `generate` if it has one."""
        if hasattr(self.inner, "generate"):
            return self.inner.generate(prompt, temperature)
        return self.answer([prompt], [temperature])[0][0]

    def draft(self, prompts: list[Prompt]) -> list[tuple[str, np.ndarray]]:
        _require_methods(self._hook, self.inner, "draft")
        return self.inner.draft(prompts)


def _require_methods(hook: Any, made: object, *names: str) -> None:
    for name in names:
        if not callable(getattr(made, name, None)):
            hook.fail(f"it returned {type(made).__name__}, which has no method {name}")


class Usage(NamedTuple):
    """What a call is charged for. Each field has a setting, such as cost_per_prompt_token."""

    prompt_tokens: int
    new_tokens: int
    reranked_passages: int


class Call(NamedTuple):
    """One answer, the passages that were read for it, and what it used."""

    answer: str
    passages: Sequence[Passage]
    usage: Usage


class Pipeline:
    """The frozen reranker and reader, which answer questions from what a retriever finds."""

    def __init__(self, settings: Settings, device: str) -> None:
        self._settings = settings
        self.reader = CheckedReader(settings, device)
        self._reranker = None
        if settings.reranker:
            self._reranker = Reranker(settings.reranker, device, settings.reranker_precision)

    def answer(self, question: str, action: Action, retriever: Retriever) -> Call:
        """Make one unbatched call that shares nothing with any other, as a deployed system does."""
        passages = _retrieve(retriever, question, action.top_k, action.multi_query)
        if action.rerank_on:
            passages = _reranked(passages, self._relevance([question], [passages])[0])
        prompt = self.reader.pack(question, passages)
        answer = self.reader.generate(prompt, action.temperature)
        reranked = len(passages) if action.rerank_on else 0
        usage = Usage(len(prompt.tokens), answer.new_tokens, reranked)
        return Call(answer.text, passages[: prompt.passages_read], usage)

    def outcomes(self, questions: Sequence[Question], retriever: Retriever) -> list[dict[str, Any]]:
        """Return a row for each question, whose JSON lists have an entry for each retrieval."""
        settings, space = self._settings, self._settings.action_space
        texts = [question.question for question in questions]

        # One search and one reranking, at the largest top_k, serve all of a question's actions.
        found = [_retrieve(retriever, t, max(space.top_ks), settings.multi_query) for t in texts]
        contexts = [
            [
                _reranked(passages[:top_k], relevance[:top_k]) if rerank_on else passages[:top_k]
                for top_k, rerank_on in space.retrievals
            ]
            for passages, relevance in zip(found, self._relevance(texts, found), strict=True)
        ]
        prompts = [
            [self.reader.pack(text, context) for context in choices]
            for text, choices in zip(texts, contexts, strict=True)
        ]

        # Equal prompts are read once. Each gets a greedy answer, then samples at each temperature.
        distinct = {prompt.tokens: prompt for choices in prompts for prompt in choices}
        sampled = [temperature for temperature in space.temperatures if temperature]
        temperatures = [0.0, *np.repeat(sampled, settings.answers_per_temperature).tolist()]
        written = self.reader.answer(list(distinct.values()), temperatures)
        answers = dict(zip(distinct, written, strict=True))

        rows = []
        for n, question in enumerate(questions):
            groups = [answers[prompt.tokens] for prompt in prompts[n]]
            lists = {
                "aliases": question.aliases,
                "observation": basic_features(texts[n], retriever.search(texts[n], SEARCH_DEPTH)),
                **_prompt_facts(question, contexts[n], prompts[n]),
                "answers": [[answer.text for answer in group] for group in groups],
                "new_tokens": [[int(answer.new_tokens) for answer in group] for group in groups],
            }
            row: dict[str, Any] = {"id": question.id, "question": texts[n], "gold": question.answer}
            if self._reranker:
                row["reranker_cut"] = self._reranker.count_cut(texts[n], found[n])
            rows.append(row | {k: json.dumps(v, ensure_ascii=False) for k, v in lists.items()})
        return rows

    def _relevance(self, queries: list[str], found: list[list[Passage]]) -> list[np.ndarray]:
        """Score each query's passages. Without a reranker they all tie, and so keep their order."""
        pairs = [(q, p) for q, passages in zip(queries, found, strict=True) for p in passages]
        scores = self._reranker.score(pairs) if self._reranker and pairs else np.zeros(len(pairs))
        return np.split(scores, np.cumsum([len(passages) for passages in found])[:-1])


def _retrieve(retriever: Retriever, question: str, count: int, twice: bool) -> list[Passage]:
    if twice:
        return search_twice(retriever, question, count)
    return retriever.search(question, count).passages


def _reranked(passages: Sequence[Passage], relevance: np.ndarray) -> list[Passage]:
    return [passages[index] for index in np.argsort(-relevance, kind="stable")]


def _prompt_facts(
    question: Question, contexts: Sequence[Sequence[Passage]], prompts: Sequence[Prompt]
) -> dict[str, list[Any]]:
    """Describe what each retrieval put into its prompt, for the cost model and the report."""
    tokens = [prompt.tokens for prompt in prompts]
    gold = question.gold_titles
    read = [c[: prompt.passages_read] for c, prompt in zip(contexts, prompts, strict=True)]

    def gold_share(passages: Sequence[Passage]) -> float | None:
        return len(gold & {passage.title for passage in passages}) / len(gold) if gold else None

    return {
        "same_prompt_as": [tokens.index(prompt) for prompt in tokens],
        "prompt_tokens": [len(prompt) for prompt in tokens],
        "retrieved": [len(context) for context in contexts],
        "passages_read": [int(prompt.passages_read) for prompt in prompts],
        "was_cut": [bool(prompt.was_cut) for prompt in prompts],
        "gold_read": list(map(gold_share, read)),
        "gold_retrieved": list(map(gold_share, contexts)),
    }


def basic_features(question: str, found: SearchResults) -> list[float]:
    """Return the observation `basic`: 16 numbers that cost nothing beyond one search."""
    words = re.findall(r"\w+", question.lower())
    return [
        float(len(words)),
        float(bool(words) and words[0] in _YES_NO_OPENERS),
        *(float(word in words) for word in _FLAGGED_WORDS),
        float(found.scores[0]) if found.passages else 0.0,
        *relative_scores(found.scores, (2, 5, 20)),
        float(len({passage.title for passage in found.passages[:10]})),
        share_found(question, found.passages[:5]),
    ]


def relative_scores(scores: np.ndarray, ranks: Sequence[int]) -> list[float]:
    """Divide the score at each rank by the best score. A rank that was not found gets 0."""
    best = float(scores[0]) if len(scores) else 0.0
    return [float(scores[r - 1]) / best if best and r <= len(scores) else 0.0 for r in ranks]


def share_found(question: str, passages: Sequence[Passage]) -> float:
    """Return the share of the question's search words that occur in any of the passages."""
    asked = set(search_words(question))
    found = {word for passage in passages for word in search_words(passage.text)}
    return len(asked & found) / max(len(asked), 1)
