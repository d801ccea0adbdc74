"""Checkpoint files: a torch file that loads with `weights_only=True`, and a manifest beside it."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from labkit.files import atomic_path, file_digest, read_json, write_json

_ARRAY = "__numpy__"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    sha256: str
    logs: Mapping[str, Any]  # each log's mark at this step
    score: float | None
    kept: bool = False  # by the setting keep_every

    @property
    def files(self) -> tuple[Path, Path]:
        """In the order in which they are written."""
        return self.path, self.path.with_suffix(".json")

    def is_whole(self) -> bool:
        return self.path.is_file() and file_digest(self.path) == self.sha256

    def load(self) -> dict[str, Any]:
        import torch

        return _restore_arrays(torch.load(self.path, map_location="cpu", weights_only=True))

    def remove(self) -> None:
        for file in reversed(self.files):
            file.unlink(missing_ok=True)


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "checkpoints"

    def newest_first(self) -> Iterator[Checkpoint]:
        for file in sorted(self._folder.glob("step-*.json"), reverse=True):
            if manifest := read_json(file):
                yield Checkpoint(file.with_suffix(".pt"), **manifest)

    def whole_at(self, step: int | None = None) -> Checkpoint | None:
        """The one at `step`, or the newest that is not damaged."""
        wanted = (found for found in self.newest_first() if step in (None, found.step))
        return next((found for found in wanted if found.is_whole()), None)

    def best_first(self) -> list[Checkpoint]:
        """Those with a score. Of equal scores, the earliest comes first."""
        scored = [found for found in self.newest_first() if found.score is not None]
        return sorted(scored, key=lambda found: (-(found.score or 0), found.step))

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        logs: Mapping[str, Any],
        score: float | None,
        kept: bool = False,
    ) -> None:
        import torch

        path = self._folder / f"step-{step:012d}.pt"
        with atomic_path(path) as partial:
            # Through a Python file, so that a full disk is an OSError that says so.
            with partial.open("wb") as file:
                torch.save(_as_plain(state), file)
            digest = file_digest(partial)
        manifest = {"step": step, "sha256": digest, "logs": logs, "score": score}
        manifest |= {"kept": True} if kept else {}
        write_json(path.with_suffix(".json"), manifest)

    def prune(self, keep: int) -> None:
        best = self.best_first()[:1]
        for checkpoint in list(self.newest_first())[keep:]:
            if checkpoint not in best and not checkpoint.kept:
                checkpoint.remove()

    def remove_after(self, step: int) -> None:
        for file in self._folder.glob("step-*"):
            if int(file.stem.removeprefix("step-")) > step:
                file.unlink()


def _as_plain(value: Any) -> Any:
    """`value` in the types that load without unpickling. Others fail now, not at the resume."""
    import torch

    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            raise TypeError("A checkpoint cannot hold an array of Python objects.")
        content = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {_ARRAY: content, "dtype": value.dtype.str, "shape": list(value.shape)}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {_as_plain(key): _as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_as_plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, bool | int | float | str | torch.Tensor):
        return value
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")


def _restore_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            content = bytearray(value[_ARRAY].numpy())
            return np.frombuffer(content, value["dtype"]).reshape(value["shape"])
        return {key: _restore_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_restore_arrays(item) for item in value)
    return value
