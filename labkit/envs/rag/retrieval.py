"""Passages, the retrievers that search them, and the cross-encoder that reranks what they find.

A retriever is any object with `search(query, count)`. Importing this module loads no model library.
"""

import abc
import collections
import dataclasses
import functools
import itertools
import math
import os
import sys
import threading
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import regex

from labkit import hub
from labkit.datasets.contexts import Paragraph
from labkit.envs.bm25 import import_bm25s
from labkit.errors import InputError, InputWarning
from labkit.files import read_json

__all__ = [
    "Bm25",
    "Dense",
    "Embedder",
    "Hybrid",
    "Passage",
    "RankBm25",
    "Reranker",
    "SearchResults",
]

MAX_PAIR_TOKENS = 256
_FUSION_DEPTH, _FUSION_CONSTANT = 100, 60
# A sentence-transformers model keeps its further layers in folders such as 2_Dense.
_MODULE_WEIGHTS = ("*_*/model.safetensors", "*_*/pytorch_model.bin")
_RELEVANT_LABELS = {"relevant", "positive", "entailment", "duplicate", "match", "true", "yes"}

# These scripts put no spaces between words, or in Korean between a word and its particles.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"(?V1)([\w&&{UNSPACED}]+)|([A-Za-z](?:\+\+|#)|[\w--{UNSPACED}]+)")
# These letters are grammar: the end of "Anna's" or "don't", and the "A" that opens a sentence.
_GRAMMAR = regex.compile(r"['’](?<=\w.)[stdm]\b|A(?<!\w[ -]?A)(?= \w)")


@dataclasses.dataclass(frozen=True)
class Passage:
    """A sentence or a paragraph, with the title of its article, which may be empty."""

    title: str
    body: str

    @property
    def text(self) -> str:
        return f"{self.title}: {self.body}" if self.title else self.body


class SearchResults(NamedTuple):
    """The passages that a search found, best first, and the score of each."""

    passages: list[Passage]
    scores: np.ndarray


class Retriever(Protocol):
    def search(self, query: str, count: int) -> SearchResults:
        """Return the best passages for the query, at most `count` of them."""


def as_passages(paragraphs: Iterable[Paragraph], unit: str) -> list[Passage]:
    """Return the distinct passages in order. `unit` is "sentences" or "paragraphs"."""
    passages: dict[Passage, None] = {}
    for paragraph in paragraphs:
        whole = [" ".join(paragraph.sentences)]
        for body in paragraph.sentences if unit == "sentences" else filter(None, whole):
            passages[Passage(paragraph.title, body)] = None
    return list(passages)


def search_words(text: str) -> list[str]:
    """Split a text into the lower-case words that BM25 matches.

    English stop words are left out unless they are in capitals, as in "vitamin A". Text in a script
    without spaces, such as Chinese, is split into its characters and each pair of neighbours.
    """
    stop_words = _stop_words()
    words: list[str] = []
    for unspaced, word in _WORD.findall(_GRAMMAR.sub("", unicodedata.normalize("NFKC", text))):
        if unspaced:
            words += [*unspaced, *map("".join, itertools.pairwise(unspaced))]
        elif word.isupper() or word.lower() not in stop_words:
            words.append(word.casefold())
    return words


@functools.cache
def _stop_words() -> frozenset[str]:
    return frozenset(import_bm25s().stopwords.STOPWORDS_EN)


def search_twice(retriever: Retriever, question: str, count: int) -> list[Passage]:
    """Search for the question, search again for its second hop, and interleave the two lists.

    The second query has the question's words that the best passage lacks, which are still open,
    and that passage's words that the question lacks, which may name the next article.
    """
    first = retriever.search(question, count).passages
    if not first:
        return []
    asked, read = search_words(question), search_words(first[0].text)
    words = [w for w in asked if w not in read] + [w for w in read if w not in asked]
    second = retriever.search(" ".join(words) or question, count).passages
    interleaved = filter(None, itertools.chain(*itertools.zip_longest(first, second)))
    return list(dict.fromkeys(interleaved))[:count]


def _best(passages: Sequence[Passage], scores: np.ndarray, count: int) -> SearchResults:
    """Return the passages with the highest scores. Of two that tie, the earlier comes first."""
    count = min(count, len(scores))
    if count < 1:
        return SearchResults([], scores[:0])
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    best = contenders[np.argsort(-scores[contenders], kind="stable")[:count]]
    return SearchResults([passages[index] for index in best], scores[best])


class _Lexical(abc.ABC):
    """A retriever that scores every passage by the words that it shares with the query."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages
        # Interning keeps one copy of each word, which more than halves the peak memory.
        words = [list(map(sys.intern, search_words(passage.text))) for passage in passages]
        self._is_blank = not any(words)  # Neither library can index a corpus without words.
        self._index: Any = None if self._is_blank else self._build(words)

    def search(self, query: str, count: int) -> SearchResults:
        return self.best(self.scores(search_words(query)), count)

    def scores(self, words: list[str]) -> np.ndarray:
        """Return every passage's score for a query's search words."""
        if self._is_blank or not words:
            return np.zeros(len(self._passages))
        return self._index.get_scores(words)

    def best(self, scores: np.ndarray, count: int) -> SearchResults:
        return _best(self._passages, scores, count)

    @abc.abstractmethod
    def _build(self, words: list[list[str]]) -> Any:
        """Return an index of the passages' words, which has `get_scores(words)`."""


class Bm25(_Lexical):
    """BM25 (Robertson and Zaragoza, 2009) in Lucene's form, by the library bm25s.

    A passage scores the sum over the query's words of idf × tf / (tf + 1.5 × (0.25 + 0.75 × length
    / mean length)), where idf = ln(1 + (N − n + 0.5) / (n + 0.5)) for a word in n of N passages.
    """

    def _build(self, words: list[list[str]]) -> Any:
        index = import_bm25s().BM25()
        index.index(words, show_progress=False)
        return index


class RankBm25(_Lexical):
    """BM25 by the library rank-bm25, which searches about a hundred times more slowly."""

    def _build(self, words: list[list[str]]) -> Any:
        from rank_bm25 import BM25Okapi

        index = BM25Okapi(words)
        # The library's idf is zero for a word in half of the passages, and can be negative for a
        # commoner one. Lucene's idf, which `Bm25` uses too, is always positive.
        counts = collections.Counter(word for passage in words for word in set(passage))
        index.idf = {w: math.log1p((len(words) - n + 0.5) / (n + 0.5)) for w, n in counts.items()}
        return index


class Embedder:
    """A sentence-transformers model, given by its hub name or its folder.

    Queries and passages get the prompts in the model's configuration. The vectors have unit length,
    unless the model was trained for the plain dot product.
    """

    def __init__(self, model: str | os.PathLike[str], device: str = "cpu") -> None:
        from sentence_transformers import SentenceTransformer

        folder = hub.model_folder(str(model), "embedder", also=_MODULE_WEIGHTS)
        with hub.quiet_loading():
            self._model = SentenceTransformer(str(folder), device=device)
        self._batch_size = 16 if device == "cpu" else 256
        self._lock = threading.Lock()  # A tokenizer serves one thread at a time.
        # The library's encode_document takes an empty "document" prompt over a given "passage" one.
        prompts = self._model.prompts
        query = prompts.get("query") or ""
        passage = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), "")
        default = "" if query or passage else prompts.get(self._model.default_prompt_name, "")
        self._query_prompt, self._passage_prompt = query or default, passage or default

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        """Return a vector for each query, as an array of (texts, width)."""
        return self._embed(self._model.encode_query, texts, self._query_prompt)

    def embed_passages(self, texts: Sequence[str]) -> np.ndarray:
        """Return a vector for each passage's text, as an array of (texts, width)."""
        return self._embed(self._model.encode_document, texts, self._passage_prompt)

    def count_cut(self, texts: Sequence[str]) -> int:
        """Count the passages that are longer than the model reads."""
        limit = self._model.max_seq_length or math.inf
        if limit == math.inf:
            return 0
        with self._lock:
            prompted = [self._passage_prompt + text for text in texts]
            return _count_longer(self._model.tokenizer, limit, prompted)

    def cut_warning(self, cut: int, total: int) -> str:
        return (
            f"{cut:,} of {total:,} passages are longer than the {self._model.max_seq_length} "
            "tokens that the embedder reads. They were cut, so a dense search can't find what they "
            "say after that. Use shorter passages or another embedder."
        )

    def _embed(self, encode: Any, texts: Sequence[str], prompt: str) -> np.ndarray:
        with self._lock:
            vectors = encode(
                list(texts),
                prompt=prompt,
                batch_size=self._batch_size,
                normalize_embeddings=self._model.similarity_fn_name != "dot",
                show_progress_bar=False,
            )
        return vectors.astype(np.float32, copy=False)


class Dense:
    """An exact search by the inner product of embeddings.

    `vectors` holds the passages' embeddings, (passages, width), if they have been made already.
    """

    def __init__(
        self, passages: Sequence[Passage], embedder: Embedder, vectors: np.ndarray | None = None
    ) -> None:
        self._passages, self._embedder = passages, embedder
        if vectors is None:
            texts = [passage.text for passage in passages]
            vectors = embedder.embed_passages(texts)
            if cut := embedder.count_cut(texts):
                warnings.warn(embedder.cut_warning(cut, len(texts)), InputWarning, stacklevel=2)
        self._index: Any = vectors
        # On macOS, faiss and torch each bring an OpenMP runtime, and the two crash together.
        if sys.platform != "darwin":
            import faiss

            self._index = faiss.IndexFlatIP(vectors.shape[1])
            self._index.add(vectors)

    def search(self, query: str, count: int) -> SearchResults:
        vector = self._embedder.embed_queries([query])
        if isinstance(self._index, np.ndarray):
            return _best(self._passages, self._index @ vector[0], count)
        scores, best = self._index.search(vector, min(count, len(self._passages)))
        return SearchResults([self._passages[index] for index in best[0]], scores[0])


class Hybrid:
    """Reciprocal rank fusion (Cormack et al., SIGIR 2009).

    A passage scores the sum of 1 / (60 + rank) over the retrievers that rank it in their top 100.
    """

    def __init__(self, *retrievers: Retriever) -> None:
        self._retrievers = retrievers

    def search(self, query: str, count: int) -> SearchResults:
        scores: dict[Passage, float] = collections.defaultdict(float)
        for retriever in self._retrievers:
            found = retriever.search(query, max(count, _FUSION_DEPTH))
            for rank, passage in enumerate(found.passages, start=1):
                scores[passage] += 1 / (_FUSION_CONSTANT + rank)
        best = sorted(scores, key=lambda passage: -scores[passage])[:count]
        return SearchResults(best, np.array([scores[passage] for passage in best]))


class Reranker:
    """A cross-encoder, given by its hub name or its folder, in "float32" or "bfloat16"."""

    def __init__(
        self, model: str | os.PathLike[str], device: str = "cpu", precision: str = "float32"
    ) -> None:
        from sentence_transformers import CrossEncoder

        from labkit.envs.rag.reader import dtype_of

        dtype = dtype_of(precision)
        folder = hub.model_folder(str(model), "reranker", also=_MODULE_WEIGHTS)
        self._label = relevant_label(folder / "config.json", str(model))
        with hub.quiet_loading():
            self._model = CrossEncoder(str(folder), device=device, max_length=MAX_PAIR_TOKENS)
        self._model.to(dtype)
        # Pairs are sorted by length, so on a CPU small batches waste the least on padding.
        self._batch_size = 8 if device == "cpu" else 256

    def score(self, pairs: Sequence[tuple[str, Passage]]) -> np.ndarray:
        """Return one relevance for each pair of a query and a passage. Higher is better."""
        texts = [(query, passage.text) for query, passage in pairs]
        options = {"batch_size": self._batch_size, "show_progress_bar": False}
        if self._model.num_labels == 1:
            return self._model.predict(texts, **options)
        # With several labels, the relevance is the log-odds of the one that means relevant.
        logits = self._model.predict(texts, activation_fn=lambda logits: logits, **options)
        others = np.delete(logits, self._label, axis=1)
        return logits[:, self._label] - np.logaddexp.reduce(others, axis=1)

    def count_cut(self, query: str, passages: Sequence[Passage]) -> int:
        """Count the passages that, together with the query, are longer than the model reads."""
        texts = [passage.text for passage in passages]
        return _count_longer(self._model.tokenizer, MAX_PAIR_TOKENS, [query] * len(texts), texts)


def relevant_label(config_file: Path, name: str) -> int:
    """Return the number of a cross-encoder's output that means relevant, or refuse the model."""
    labels = (read_json(config_file) or {}).get("id2label") or {}
    named = [int(number) for number, label in labels.items() if label.lower() in _RELEVANT_LABELS]
    if len(named) == 1:
        return named[0]
    if len(labels) > 2:
        raise InputError(
            f"reranker: '{name}' has {len(labels)} labels, and none of them plainly means relevant."
        )
    return 1  # By convention, the second of two labels is the positive one.


def _count_longer(tokenizer: Any, limit: float, *texts: list[str]) -> int:
    if not texts[0]:
        return 0
    return sum(len(ids) > limit for ids in tokenizer(*texts, verbose=False).input_ids)
