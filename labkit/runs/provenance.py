"""What a run was made with: code, packages and hardware."""

import ast
import functools
import hashlib
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import labkit
from labkit.files import value_digest

_ROOT = Path(labkit.__file__).parent
_KIT_PACKAGES = {"runs", "reports", "studies", "cli"}
_LIBRARIES = {
    "torch": "torch",
    "numpy": "numpy",
    "scipy": "scipy",
    "numba": "numba",
    "gymnasium": "gymnasium",
    "stable_baselines3": "stable-baselines3",
    "transformers": "transformers",
    "sentence_transformers": "sentence-transformers",
    "peft": "peft",
    "bm25s": "bm25s",
    "sklearn": "scikit-learn",
}


def code_digest(first: Path, with_labkit: bool = True) -> str:
    """Digest of a lab's module and of the lab files and parts that it imports, however late.

    A lab's report code is not imported by it, so restyling a figure makes nothing stale.
    """
    return value_digest(sorted(source_files(first, with_labkit).values()))[:16]


def source_files(first: Path, with_labkit: bool = False) -> dict[Path, str]:
    """A file and those that it imports, with their digests. A user's file may import its
    neighbours."""
    digests: dict[Path, str] = {}
    waiting = [first]
    while waiting:
        file = waiting.pop()
        if file not in digests:
            status = file.stat()
            digests[file], imported = _scan(file, status.st_size, status.st_mtime_ns)
            waiting += [f for f in imported if with_labkit or not f.is_relative_to(_ROOT)]
    return digests


def kit_digest() -> str:
    """Of all of labkit's code, which must be the same on every machine of a batch."""
    return value_digest(sorted(_read(file)[0] for file in _ROOT.rglob("*.py")))[:16]


def _read(file: Path) -> tuple[str, str]:
    source = file.read_text(encoding="utf-8-sig", errors="replace")  # line endings are read as \n
    return hashlib.sha256(source.encode()).hexdigest(), source


_version = functools.cache(metadata.version)


@functools.cache
def _scan(file: Path, size: int, modified: int) -> tuple[str, list[Path]]:
    digest, source = _read(file)
    try:
        names = list(_imported_names(ast.parse(source), file))
    except SyntaxError:  # a file in mid-edit; training will say where
        names = []
    files = [found for name in names if (found := _source_file(name))]
    if not file.is_relative_to(_ROOT):
        beside = (file.with_name(f"{name}.py") for name in names if name.isidentifier())
        files += filter(Path.is_file, beside)
    return digest, files


def _imported_names(tree: ast.AST, file: Path) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = [node.module] if node.module else []
            if node.level and file.is_relative_to(_ROOT):
                parts = [*file.parents[node.level - 1].relative_to(_ROOT.parent).parts, *parts]
            module = ".".join(parts)
            for alias in node.names:
                submodule = f"{module}.{alias.name}"
                yield submodule if _source_file(submodule) else module


def _source_file(module: str) -> Path | None:
    """The file of a lab's module or a part; None for the kit's own modules."""
    top, *parts = module.split(".")
    if top != "labkit" or not parts or parts[0] in _KIT_PACKAGES or not (_ROOT / parts[0]).is_dir():
        return None
    base = _ROOT.joinpath(*parts)
    return next((f for f in (base / "__init__.py", base.with_suffix(".py")) if f.is_file()), None)


def package_versions() -> dict[str, str]:
    """Versions of Python, labkit, and the numerical libraries that have been loaded."""
    loaded = [name for module, name in _LIBRARIES.items() if module in sys.modules]
    versions = {name: _version(name) for name in loaded}
    return {"python": platform.python_version(), "labkit": labkit.__version__, **versions}


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text(encoding="utf-8").splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
