"""The pooled corpus, BM25 over it, and the cross-encoder that reranks."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import bm25s
import numpy as np

from labkit.datasets.hotpotqa import Question

_LONGEST_PAIR = 256


@dataclasses.dataclass(frozen=True)
class Passage:
    title: str
    body: str

    @property
    def text(self) -> str:
        return f"{self.title}: {self.body}"


def pool_passages(questions: Iterable[Question], unit: str) -> list[Passage]:
    """The distinct sentences or paragraphs in the contexts of all the questions."""
    passages: dict[Passage, None] = {}
    for question in questions:
        for paragraph in question.context:
            whole = [" ".join(paragraph.sentences)]
            for body in paragraph.sentences if unit == "sentences" else filter(None, whole):
                passages[Passage(paragraph.title, body)] = None
    return list(passages)


def search_words(texts: Sequence[str]) -> list[list[str]]:
    """Lower-case words without English stop words."""
    return bm25s.tokenize(list(texts), stopwords="en", return_ids=False, show_progress=False)


class Bm25:
    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages
        self._index = bm25s.BM25()
        self._index.index(search_words([p.text for p in passages]), show_progress=False)

    def search(self, query: str, count: int) -> tuple[list[Passage], np.ndarray]:
        """The best passages and their scores. Of equal scores, the earlier passage comes first."""
        words = search_words([query])[0]
        scores = self._index.get_scores(words) if words else np.zeros(len(self._passages))
        count = min(count, len(scores))
        contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        best = contenders[np.argsort(-scores[contenders], kind="stable")[:count]]
        return [self._passages[index] for index in best], scores[best]


class Reranker:
    def __init__(self, folder: Path, device: str) -> None:
        from sentence_transformers import CrossEncoder

        self._model = CrossEncoder(str(folder), device=device, max_length=_LONGEST_PAIR)
        # Pairs are sorted by length, so on a CPU small batches waste the least on padding.
        self._batch_size = 8 if device == "cpu" else 256

    def score(self, pairs: Sequence[tuple[str, Passage]]) -> np.ndarray:
        texts = [(query, passage.text) for query, passage in pairs]
        return self._model.predict(texts, batch_size=self._batch_size, show_progress_bar=False)
