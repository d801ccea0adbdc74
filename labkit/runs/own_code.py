"""The user's own Python files: a function given as a setting, or a whole lab."""

import ast
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from labkit.errors import InputError, suggestion
from labkit.files import value_digest
from labkit.runs.provenance import code_digest, source_files

_modules: dict[tuple[Path, str], ModuleType] = {}


def load_module(path: Path) -> ModuleType:
    """Run the file as it is now. Modules beside it can be imported."""
    _parse(path)
    path = path.resolve()
    key = (path, code_digest(path))
    if key not in _modules:
        for file in source_files(path):
            if file.parent == path.parent:  # it may have been edited since it was imported
                sys.modules.pop(file.stem, None)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = ModuleType(f"labkit_own_{value_digest([str(path), key[1]])[:12]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module  # where pydantic and dataclasses look for names
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = [frame.lineno for frame in frames if frame.filename == str(path)][-1]
            raise InputError(f"{path}, line {line}: {type(error).__name__}: {error}") from error
        _modules[key] = module
    return _modules[key]


def load_function(reference: str) -> Callable[..., Any]:
    """The function that a setting such as my_loss.py:name stands for."""
    path, name = split_reference(reference)
    return getattr(load_module(path), name)


def function_digest(reference: str) -> str:
    """Of the function's name, its file, and the modules beside it that it imports. Runs none."""
    path, name = split_reference(reference)
    defined = _defined_names(_parse(path))
    if name not in defined:
        hint = suggestion(name, defined) if defined else ""
        raise InputError(f"{path} defines no '{name}'. {hint}".strip())
    return value_digest([code_digest(path, with_labkit=False), name])


def split_reference(reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    if not file.strip() or not name.strip().isidentifier():
        raise InputError(f"expected FILE.py:FUNCTION, such as my_loss.py:loss, not '{reference}'.")
    return Path(file.strip()).expanduser(), name.strip()


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), path)
    except FileNotFoundError:
        raise InputError(f"there is no file '{path}'.") from None
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
        raise InputError(f"{path}{line}: not valid Python: {error.args[0]}.") from None


def _defined_names(tree: ast.Module) -> list[str]:
    names = []
    waiting: list[ast.AST] = list(tree.body)
    while waiting:
        node = waiting.pop(0)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.ImportFrom):
            names += [alias.asname or alias.name for alias in node.names]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.append(node.id)
        else:
            waiting += ast.iter_child_nodes(node)
    return names
