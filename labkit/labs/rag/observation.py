"""What a policy sees: never the gold answer, nor anything that it has not paid for."""

import re
from collections.abc import Sequence

import numpy as np

from labkit import hub
from labkit.labs.rag.actions import DRAFT, TOP_KS
from labkit.labs.rag.embedding import Embedder
from labkit.labs.rag.passages import Passage
from labkit.labs.rag.retrieval import Found, Retriever, search_words
from labkit.labs.rag.settings import Settings
from labkit.rewards.qa import answer_words

_YES_NO_OPENERS = frozenset("is are was were do does did has have had can could will would".split())
_FLAGGED_WORDS = ("or", "both", "who", "what", "which", "when", "where", "how")
_COMPARED_RANKS = (2, 5, 20)
_FURTHER_RANKS = (3, 10, 50)


class Observer:
    """Makes the observation `kind`, and loads only the models that it takes."""

    def __init__(self, kind: str, settings: Settings, device: str) -> None:
        self._kind = kind
        if kind == "embedding":
            self._embed = Embedder(settings.embedder, device)
        elif kind == "draft":
            from labkit.labs.rag.reader import Reader

            self._reader = Reader(hub.model_folder(settings.reader, "reader"), settings, device)

    def __call__(self, questions: Sequence[str], index: Retriever) -> np.ndarray:
        """(questions, features)"""
        if self._kind == "none":
            return np.zeros((len(questions), 1))
        if self._kind == "embedding":
            return self._embed(questions).astype(float)
        found = [index.search(question, max(TOP_KS)) for question in questions]
        pairs = list(zip(questions, found, strict=True))
        parts = [[basic_features(*pair) for pair in pairs]]
        if self._kind == "retrieval":
            parts.append([_retrieval_features(*pair) for pair in pairs])
        elif self._kind == "draft":
            parts.append(self._draft_features(pairs))
        return np.hstack(parts)

    def _draft_features(self, pairs: Sequence[tuple[str, Found]]) -> list[list[float]]:
        """How sure the reader is of the cheapest action's answer, and what kind of answer it is."""
        contexts = [[p.text for p in found.passages[: DRAFT.top_k]] for _, found in pairs]
        prompts = [
            self._reader.pack(q, c).tokens for (q, _), c in zip(pairs, contexts, strict=True)
        ]
        rows = []
        for (question, _), context, (text, log_chances) in zip(
            pairs, contexts, self._reader.draft(prompts), strict=True
        ):
            words = answer_words(text)
            rows.append(
                [
                    *np.exp([log_chances.sum(), log_chances.mean(), log_chances[0]]),
                    np.log(len(log_chances)),
                    float(words in (["yes"], ["no"])),
                    float(_holds(" ".join(context), words)),
                    float(_holds(question, words)),
                ]
            )
        return rows


def basic_features(question: str, found: Found) -> list[float]:
    """16 numbers that cost nothing beyond one search."""
    words = re.findall(r"\w+", question.lower())
    return [
        float(len(words)),
        float(bool(words) and words[0] in _YES_NO_OPENERS),
        *(float(word in words) for word in _FLAGGED_WORDS),
        float(found.scores[0]),
        *_relative_scores(found.scores, _COMPARED_RANKS),
        float(len({passage.title for passage in found.passages[:10]})),
        _share_found(question, found.passages[:5]),
    ]


def _retrieval_features(question: str, found: Found) -> list[float]:
    """For each top_k: what it finds of the question, its articles, and how long a read it is."""
    features = _relative_scores(found.scores, _FURTHER_RANKS)
    for top_k in TOP_KS:
        passages = found.passages[:top_k]
        titles = {re.sub(r"\s*\(.*\)$", "", passage.title) for passage in passages}
        features += [
            _share_found(question, passages),
            len(titles),
            sum(_holds(question, answer_words(title)) for title in titles),
            sum(_holds(passages[0].body, answer_words(title)) for title in titles),
            np.log1p(sum(len(passage.text.split()) for passage in passages)),
        ]
    return features


def _relative_scores(scores: np.ndarray, ranks: Sequence[int]) -> list[float]:
    best = float(scores[0])
    return [float(scores[r - 1]) / best if best and r <= len(scores) else 0.0 for r in ranks]


def _share_found(question: str, passages: Sequence[Passage]) -> float:
    asked, *found = map(set, search_words([question, *(p.text for p in passages)]))
    return len(asked & set().union(*found)) / max(len(asked), 1)


def _holds(text: str, words: Sequence[str]) -> bool:
    return bool(words) and f" {' '.join(words)} " in f" {' '.join(answer_words(text))} "
