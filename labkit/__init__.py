"""labkit: reinforcement-learning experiments as resumable, self-reporting notebooks."""

from typing import TYPE_CHECKING, Any

from labkit.errors import InputError

if TYPE_CHECKING:
    from labkit.studies.study import Study

__all__ = ["InputError", "Study"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Lazy, so that using one part does not load pandas and pydantic.
    if name == "Study":
        from labkit.studies.study import Study

        return Study
    raise AttributeError(f"module 'labkit' has no attribute {name!r}")
