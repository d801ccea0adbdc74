"""Models and data sets from the Hugging Face hub, or from a local copy."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from labkit.errors import InputError

_MODEL_FILES = ("*.json", "*.model", "*.txt", "*.jinja", "model*.safetensors")


def model_folder(name: str, setting: str) -> Path:
    """The folder of a model, given as a folder or by its hub name. `setting` names it in errors."""
    folder = _model_files(name, setting, _MODEL_FILES)
    if not any(folder.glob("*.safetensors")):
        folder = _model_files(name, setting, (*_MODEL_FILES, "pytorch_model*.bin"))
    return folder


def model_config(name: str, setting: str) -> Path:
    """A model's config.json, without its weights."""
    return _model_files(name, setting, ("config.json",)) / "config.json"


def _model_files(name: str, setting: str, patterns: tuple[str, ...]) -> Path:
    local = Path(name).expanduser()
    if local.exists() or name.startswith((".", "/", "~")):
        if not (local / "config.json").is_file():
            raise InputError(f"{setting}: '{name}' is not a model's folder: it has no config.json.")
        return local
    advice = f"To use a local copy, set {setting} to its folder: --set {setting}=/path/to/model"
    return _snapshot(name, "model", patterns, advice)


def dataset_files(name: str, pattern: str, setting: str) -> list[Path]:
    """The files of a hub data set that match `pattern`, in order."""
    advice = f"To use a local copy, set {setting} to its file: --set {setting}=/path/to/file"
    files = sorted(_snapshot(name, "dataset", (pattern,), advice).glob(pattern))
    if not files:
        raise InputError(f"Could not download {pattern} of the dataset '{name}'. {advice}")
    return files


@contextlib.contextmanager
def quiet_loading() -> Iterator[None]:
    """Without transformers' progress bar, or its false alarm about Flan-T5's untied weights."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def revision(path: Path) -> str | None:
    """The hub commit of a downloaded file or folder; None for a local copy."""
    return next(
        (part.name for part in (path, *path.parents) if part.parent.name == "snapshots"), None
    )


@functools.cache
def _snapshot(name: str, kind: str, patterns: tuple[str, ...], advice: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(name, repo_type=kind, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's HTTP client, and so its errors, vary by version
        raise InputError(
            f"Could not download the {kind} '{name}' from the Hugging Face hub "
            f"({_cause(error)}). {advice}"
        ) from None


def _cause(error: BaseException) -> str:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    status = getattr(response, "status_code", None)
    if status in (401, 403):
        return (
            f"HTTP {status}: check the name. If it is gated or private, accept its licence on its "
            "page and set HF_TOKEN"
        )
    if status:
        return f"HTTP {status}"
    if isinstance(error, ValueError):
        return "that is neither a valid name nor an existing path"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return "no connection, and no copy in the cache"
