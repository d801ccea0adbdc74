"""Retrieve, rerank and read: one action's answer, or every action's answers to a few questions."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from labkit import hub
from labkit.datasets.hotpotqa import Question
from labkit.labs.rag.actions import RETRIEVALS, TOP_KS, Action
from labkit.labs.rag.cost_model import Amounts
from labkit.labs.rag.observation import basic_features
from labkit.labs.rag.passages import Passage
from labkit.labs.rag.reader import Prompt, Reader
from labkit.labs.rag.retrieval import Reranker, Retriever
from labkit.labs.rag.settings import PipelineSettings


class Call(NamedTuple):
    answer: str
    passages: Sequence[Passage]  # those read
    amounts: Amounts


class Pipeline:
    def __init__(self, settings: PipelineSettings, device: str) -> None:
        self._multi_query = settings.multi_query
        self.reader = Reader(hub.model_folder(settings.reader, "reader"), settings, device)
        self._reranker = None
        if settings.reranker:
            self._reranker = Reranker(hub.model_folder(settings.reranker, "reranker"), device)

    def answer(self, question: str, action: Action, index: Retriever) -> Call:
        """One unbatched call that shares nothing with any other, as a deployed system makes it."""
        passages: Sequence[Passage] = index.retrieve(question, action.top_k, action.multi_query)
        if action.rerank_on:
            relevance = self._relevance([(question, passage) for passage in passages])
            passages = _context(passages, relevance, action.top_k, rerank_on=True)
        prompt = self.reader.pack(question, [passage.text for passage in passages])
        answer = self.reader.generate(prompt.tokens, action.temperature)
        amounts = Amounts(len(prompt.tokens), answer.new_tokens, len(passages) * action.rerank_on)
        return Call(answer.text, passages[: prompt.passages_read], amounts)

    def outcomes(self, questions: Sequence[Question], index: Retriever) -> list[dict[str, Any]]:
        """One row per question, whose lists run over RETRIEVALS. Equal prompts are read once."""
        texts = [question.question for question in questions]
        found = [index.retrieve(text, max(TOP_KS), self._multi_query) for text in texts]
        pairs = [(text, p) for text, passages in zip(texts, found, strict=True) for p in passages]
        relevance = self._relevance(pairs).reshape(len(questions), -1)
        contexts = [
            [_context(passages, scores, *retrieval) for retrieval in RETRIEVALS]
            for passages, scores in zip(found, relevance, strict=True)
        ]
        prompts = [
            [self.reader.pack(text, [p.text for p in context]) for context in choices]
            for text, choices in zip(texts, contexts, strict=True)
        ]
        distinct = list(dict.fromkeys(prompt.tokens for choices in prompts for prompt in choices))
        answers = dict(zip(distinct, self.reader.answer(distinct), strict=True))

        rows = []
        for n, question in enumerate(questions):
            read = [answers[prompt.tokens] for prompt in prompts[n]]
            lists = {
                "observation": basic_features(texts[n], index.search(texts[n], max(TOP_KS))),
                **_prompt_facts(question, contexts[n], prompts[n]),
                "answers": [[answer.text for answer in group] for group in read],
                "new_tokens": [[answer.new_tokens for answer in group] for group in read],
            }
            rows.append({name: json.dumps(v, ensure_ascii=False) for name, v in lists.items()})
        return rows

    def _relevance(self, pairs: Sequence[tuple[str, Passage]]) -> np.ndarray:
        """Without a reranker the order stays, so reranked prompts repeat the plain ones."""
        return self._reranker.score(pairs) if self._reranker else np.zeros(len(pairs))


def _context(
    passages: Sequence[Passage], relevance: np.ndarray, top_k: int, rerank_on: bool
) -> Sequence[Passage]:
    if not rerank_on:
        return passages[:top_k]
    return [passages[index] for index in np.argsort(-relevance[:top_k], kind="stable")]


def _prompt_facts(
    question: Question, contexts: Sequence[Sequence[Passage]], prompts: Sequence[Prompt]
) -> dict[str, list[Any]]:
    tokens = [prompt.tokens for prompt in prompts]
    gold = question.gold_titles
    read = [c[: prompt.passages_read] for c, prompt in zip(contexts, prompts, strict=True)]

    def gold_share(passages: Sequence[Passage]) -> float | None:
        return len(gold & {passage.title for passage in passages}) / len(gold) if gold else None

    return {
        "same_prompt_as": [tokens.index(prompt) for prompt in tokens],
        "prompt_tokens": [len(prompt) for prompt in tokens],
        "retrieved": [len(context) for context in contexts],
        "passages_read": [prompt.passages_read for prompt in prompts],
        "was_cut": [prompt.was_cut for prompt in prompts],
        "gold_read": list(map(gold_share, read)),
        "gold_retrieved": list(map(gold_share, contexts)),
    }
