"""Retrieve, rerank and read: every action's answers to a few questions."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from labkit import hub
from labkit.datasets.hotpotqa import Question
from labkit.labs.rag.actions import RETRIEVALS, TOP_KS
from labkit.labs.rag.observation import observe
from labkit.labs.rag.reader import Prompt, Reader
from labkit.labs.rag.retrieval import Bm25, Passage, Reranker
from labkit.labs.rag.settings import PipelineSettings


class Pipeline:
    def __init__(self, index: Bm25, settings: PipelineSettings, device: str) -> None:
        self.index = index
        self.reader = Reader(hub.model_folder(settings.reader, "reader"), settings, device)
        self.reranker = Reranker(hub.model_folder(settings.reranker, "reranker"), device)

    def outcomes(self, questions: Sequence[Question]) -> list[dict[str, Any]]:
        """One row per question, whose lists run over RETRIEVALS. Equal prompts are read once."""
        texts = [question.question for question in questions]
        found = [self.index.search(text, max(TOP_KS)) for text in texts]
        pairs = [
            (text, p) for text, (passages, _) in zip(texts, found, strict=True) for p in passages
        ]
        relevance = self.reranker.score(pairs).reshape(len(questions), -1)
        contexts = [
            [_context(passages, scores, *retrieval) for retrieval in RETRIEVALS]
            for (passages, _), scores in zip(found, relevance, strict=True)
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
                "observation": observe(texts[n], *found[n]),
                **_prompt_facts(question, contexts[n], prompts[n]),
                "answers": [[answer.text for answer in group] for group in read],
                "new_tokens": [[answer.new_tokens for answer in group] for group in read],
            }
            rows.append({name: json.dumps(v, ensure_ascii=False) for name, v in lists.items()})
        return rows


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
    titles_read = [
        {passage.title for passage in context[: prompt.passages_read]}
        for context, prompt in zip(contexts, prompts, strict=True)
    ]
    return {
        "same_prompt_as": [tokens.index(prompt) for prompt in tokens],
        "prompt_tokens": [len(prompt) for prompt in tokens],
        "retrieved": [len(context) for context in contexts],
        "passages_read": [prompt.passages_read for prompt in prompts],
        "was_cut": [prompt.was_cut for prompt in prompts],
        "gold_read": [len(gold & titles) / len(gold) if gold else None for titles in titles_read],
    }
