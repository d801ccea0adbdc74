"""The retrievers, the second query, and the cross-encoder that reranks."""

import abc
import collections
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import bm25s
import numpy as np

from labkit import hub
from labkit.labs.rag.embedding import Embedder
from labkit.labs.rag.passages import Passage
from labkit.labs.rag.settings import IndexSettings

_LONGEST_PAIR = 256
_FUSED, _FUSION_CONSTANT = 100, 60


class Found(NamedTuple):
    """The best come first."""

    passages: list[Passage]
    scores: np.ndarray


def search_words(texts: Sequence[str]) -> list[list[str]]:
    """Lower-case words without English stop words."""
    return bm25s.tokenize(list(texts), stopwords="en", return_ids=False, show_progress=False)


class Retriever(abc.ABC):
    @abc.abstractmethod
    def search(self, query: str, count: int) -> Found: ...

    def retrieve(self, question: str, count: int, multi_query: bool) -> list[Passage]:
        """With `multi_query`, a second search follows the best passage's lead, and the two lists
        are dealt in turn. It asks for what that passage leaves open, and for what it brings up."""
        first = self.search(question, count).passages
        if not multi_query:
            return first
        asked, read = search_words([question, first[0].text])
        words = [w for w in asked if w not in read] + [w for w in read if w not in asked]
        second = self.search(" ".join(words) or question, count).passages
        return list(dict.fromkeys(itertools.chain(*zip(first, second, strict=True))))[:count]


class _Lexical(Retriever):
    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages
        words = search_words([p.text for p in passages])
        self._is_blank = not any(words)  # which neither library can index
        if not self._is_blank:
            self._build(words)

    def search(self, query: str, count: int) -> Found:
        """Of equal scores, the earlier passage comes first."""
        words = [] if self._is_blank else search_words([query])[0]
        scores = self._scores(words) if words else np.zeros(len(self._passages))
        count = min(count, len(scores))
        contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        best = contenders[np.argsort(-scores[contenders], kind="stable")[:count]]
        return Found([self._passages[index] for index in best], scores[best])

    @abc.abstractmethod
    def _build(self, words: list[list[str]]) -> None: ...

    @abc.abstractmethod
    def _scores(self, words: list[str]) -> np.ndarray: ...


class Bm25(_Lexical):
    def _build(self, words: list[list[str]]) -> None:
        self._index = bm25s.BM25()
        self._index.index(words, show_progress=False)

    def _scores(self, words: list[str]) -> np.ndarray:
        return self._index.get_scores(words)


class RankBm25(_Lexical):
    def _build(self, words: list[list[str]]) -> None:
        from rank_bm25 import BM25Okapi

        self._index = BM25Okapi(words)

    def _scores(self, words: list[str]) -> np.ndarray:
        return self._index.get_scores(words)


class Dense(Retriever):
    """An exact search by cosine."""

    def __init__(self, passages: Sequence[Passage], vectors: np.ndarray, embed: Embedder) -> None:
        import faiss

        self._passages, self._embed = passages, embed
        self._index = faiss.IndexFlatIP(vectors.shape[1])
        self._index.add(vectors)

    def search(self, query: str, count: int) -> Found:
        scores, best = self._index.search(self._embed([query]), min(count, len(self._passages)))
        return Found([self._passages[index] for index in best[0]], scores[0])


class Hybrid(Retriever):
    """Reciprocal rank fusion."""

    def __init__(self, *retrievers: Retriever) -> None:
        self._retrievers = retrievers

    def search(self, query: str, count: int) -> Found:
        scores: dict[Passage, float] = collections.defaultdict(float)
        for retriever in self._retrievers:
            for rank, passage in enumerate(retriever.search(query, _FUSED).passages, start=1):
                scores[passage] += 1 / (_FUSION_CONSTANT + rank)
        best = sorted(scores, key=lambda passage: -scores[passage])[:count]
        return Found(best, np.array([scores[passage] for passage in best]))


def make_retriever(
    passages: Sequence[Passage],
    settings: IndexSettings,
    device: str,
    vectors: np.ndarray | None = None,
) -> Retriever:
    """vectors: the passages' embeddings, if they have been made already."""
    if not settings.is_dense:
        return (Bm25 if settings.retriever == "bm25" else RankBm25)(passages)
    embed = Embedder(settings.embedder, device)
    dense = Dense(
        passages, embed([p.text for p in passages]) if vectors is None else vectors, embed
    )
    return dense if settings.retriever == "dense" else Hybrid(Bm25(passages), dense)


class Reranker:
    def __init__(self, folder: Path, device: str) -> None:
        from sentence_transformers import CrossEncoder

        with hub.quiet_loading():
            self._model = CrossEncoder(str(folder), device=device, max_length=_LONGEST_PAIR)
        # Pairs are sorted by length, so on a CPU small batches waste the least on padding.
        self._batch_size = 8 if device == "cpu" else 256

    def score(self, pairs: Sequence[tuple[str, Passage]]) -> np.ndarray:
        texts = [(query, passage.text) for query, passage in pairs]
        return self._model.predict(texts, batch_size=self._batch_size, show_progress_bar=False)
