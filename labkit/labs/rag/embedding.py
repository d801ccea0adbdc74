"""Sentence embeddings, and the prerequisite run that stores the corpus's."""

import threading
from collections.abc import Sequence

import numpy as np

from labkit import hub
from labkit.files import file_digest
from labkit.labs.rag.passages import pool_passages
from labkit.labs.rag.questions import load_questions
from labkit.runs import Run, StoredRun

_CHUNK = 1024  # passages between checkpoints


class Embedder:
    def __init__(self, name: str, device: str) -> None:
        from sentence_transformers import SentenceTransformer

        folder = hub.model_folder(name, "embedder")
        with hub.quiet_loading():
            self._model = SentenceTransformer(str(folder), device=device)
        self._batch_size = 16 if device == "cpu" else 256
        self._turn = threading.Lock()  # a tokenizer serves one thread at a time

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Unit vectors, (texts, width)."""
        with self._turn:
            return self._model.encode(
                list(texts),
                batch_size=self._batch_size,
                normalize_embeddings=True,
                show_progress_bar=False,
            )


def build_embeddings(run: Run) -> dict[str, float]:
    settings = run.settings
    texts = [p.text for p in pool_passages(load_questions(settings).all, settings.passages)]
    embed = Embedder(settings.embedder, run.device)
    run.used_from_hub(settings.embedder, hub.revision(hub.model_folder(settings.embedder, "")))
    digests: dict[str, str] = {}
    done = run.resume(digests=digests)
    for start in range(0, len(texts), _CHUNK):
        name, end = f"vectors/{start:09d}.npy", min(start + _CHUNK, len(texts))
        file = run.path / name
        if not (file.is_file() and file_digest(file) == digests.get(name)):
            with run.writing(name) as path:
                np.save(path, embed(texts[start:end]))
            digests[name] = file_digest(file)
        if end > done:
            run.log_to("chunks", end, file=name)
            run.checkpoint(end, len(texts))
    return {"passages_embedded": len(texts)}


def stored_vectors(needs: dict[str, StoredRun]) -> np.ndarray | None:
    """From a run's prerequisites, if it has embeddings among them."""
    if "embeddings" not in needs:
        return None
    run = needs["embeddings"]
    return np.concatenate([np.load(run.path / name) for name in run.table("chunks")["file"]])
