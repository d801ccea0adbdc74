"""What the policy sees: 16 numbers that cost nothing beyond one BM25 search."""

import re
from collections.abc import Sequence

import numpy as np

from labkit.labs.rag.retrieval import Passage, search_words

_YES_NO_OPENERS = frozenset("is are was were do does did has have had can could will would".split())
_FLAGGED_WORDS = ("or", "both", "who", "what", "which", "when", "where", "how")
_COMPARED_RANKS = (2, 5, 20)


def observe(question: str, passages: Sequence[Passage], scores: np.ndarray) -> list[float]:
    """From the question's text and its BM25 results alone: never the answer or reranker scores."""
    words = re.findall(r"\w+", question.lower())
    best = float(scores[0])
    asked, *found = map(set, search_words([question, *(p.text for p in passages[:5])]))
    return [
        float(len(words)),
        float(bool(words) and words[0] in _YES_NO_OPENERS),
        *(float(word in words) for word in _FLAGGED_WORDS),
        best,
        *(
            float(scores[rank - 1]) / best if best and rank <= len(scores) else 0.0
            for rank in _COMPARED_RANKS
        ),
        float(len({passage.title for passage in passages[:10]})),
        len(asked & set().union(*found)) / max(len(asked), 1),
    ]
