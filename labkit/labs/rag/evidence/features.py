"""What a policy sees of each candidate pair, and the run that stores it.

No feature depends on the gold answer, the gold titles or the reader.
"""

import json
import math
import re
from collections.abc import Sequence

import numpy as np

from labkit.envs.rag.pairs import Pair
from labkit.envs.rag.retrieval import Passage, Reranker, search_words
from labkit.labs.rag.evidence.outcomes import open_pairs
from labkit.labs.rag.settings import Settings
from labkit.runs import Run

_COMPARISON = re.compile(r"\b(or|both|same|common)\b|^\s*(is|are|was|were|do|does|did)\b", re.I)
_FIRST_SENTENCE = re.compile(r".*?[a-z0-9)\"]{2}[.!?](?=\s)|.*", re.DOTALL)
_NAME = re.compile(r"(?<![.!?] )(?<!^)\b[A-Z]\w+")


def store_features(run: Run) -> dict[str, float]:
    """Log the observation of every question."""
    question_set, retriever = open_pairs(run)
    questions, count = question_set.all, run.settings.candidates
    reranker = load_reranker(run.settings, run.device)
    for step in range(run.resume() + 1, len(questions) + 1):
        text = questions[step - 1].question
        observation = observe(text, retriever.search(text, count), count, reranker)
        run.log_to("features", step, observation=json.dumps(observation.tolist()))
        run.checkpoint(step, len(questions))
    return {"questions": len(questions)}


def load_reranker(settings: Settings, device: str) -> Reranker | None:
    """Load the cross-encoder, if the features need it."""
    if settings.pair_features == "cross_encoder" and settings.reranker:
        return Reranker(settings.reranker, device, settings.reranker_precision)
    return None


def observe(
    question: str, pairs: Sequence[Pair], count: int, reranker: Reranker | None = None
) -> np.ndarray:
    """Return an array of (count, features). Rows beyond the last pair are all zeros.

    The agents rely on a row's first four numbers: a 1, and then the rule's three terms.
    """
    asked = set(search_words(question))
    compares = float(bool(_COMPARISON.search(question)))
    members = [passage for pair in pairs for passage in pair.passages]
    words = {passage: _Words(passage) for passage in dict.fromkeys(members)}
    best = np.max([[pair.score, *pair.rule_terms] for pair in pairs], axis=0)

    rows = []
    for pair in pairs:
        first, second = words[pair.passages[0]], words[pair.passages[-1]]
        _, named, linked = pair.rule_terms
        row = [
            1.0,
            *pair.rule_terms,
            *(best - [pair.score, *pair.rule_terms]),
            compares,
            compares * (named == 2),
            compares * linked,
            _share(asked, first.text | second.text),
            _share((first.text | second.text) - asked, first.text & second.text),
            math.log1p(len({n for n in first.names & second.names if n not in asked})),
            _share(first.title | second.title, first.title & second.title),
        ]
        # A pair of one paragraph is described as if it held that paragraph twice.
        for own, other in ((0, -1), (-1, 0)):
            mine, theirs = words[pair.passages[own]], words[pair.passages[other]]
            row += [
                pair.terms[own].sum(),
                (pair.terms[own] - pair.terms[other]).clip(min=0).sum(),
                math.log1p(pair.ranks[own]),
                pair.named[own],
                pair.named[own] * math.log1p(len(mine.title)),
                _share(mine.title, asked),
                _share(asked, mine.opening),
                _share(asked, mine.text),
                math.log1p(len(pair.passages[own].body.split())),
                members.count(pair.passages[own]) / len(pairs),
                pair.links[own],
                pair.links[own] and pair.named[own] and not pair.named[other],
                _share(theirs.title - asked, mine.text),
                _share(theirs.title, mine.opening),
            ]
        rows.append(row)
    if reranker:
        relevance = dict(zip(words, reranker.score([(question, p) for p in words]), strict=True))
        scores = np.array([[relevance[pair.passages[n]] for n in (0, -1)] for pair in pairs])
        weaker = scores.min(axis=1, keepdims=True)
        rows = np.hstack([rows, scores, scores.max() - scores, weaker.max() - weaker]).tolist()
    return np.pad(np.array(rows, dtype=float), ((0, count - len(rows)), (0, 0))).round(4)


class _Words:
    """The search words of a paragraph's title, first sentence and text, and its proper names."""

    def __init__(self, passage: Passage) -> None:
        opening = _FIRST_SENTENCE.match(passage.body)
        self.title = set(search_words(passage.title))
        self.opening = set(search_words(opening[0] if opening else ""))
        self.text = set(search_words(passage.text))
        self.names = {name.casefold() for name in _NAME.findall(passage.body)}


def _share(words: set[str], among: set[str]) -> float:
    return len(words & among) / max(len(words), 1)
