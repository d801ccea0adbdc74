"""Statistics, figures, tables and HTML. Nothing here loads torch or numba, or unpickles a file."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labkit.reports.report import Report

__all__ = ["Report"]


def __getattr__(name: str) -> Any:
    # Lazy, so that planning does not load plotly and matplotlib.
    if name == "Report":
        from labkit.reports.report import Report

        return Report
    raise AttributeError(f"module 'labkit.reports' has no attribute {name!r}")
