"""The error for anything that the user can put right."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the place and the cause, and needs no traceback."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"InputError: {self}"]


class InputWarning(UserWarning):
    """Input that can be used, but may not be what was meant."""


def suggestion(name: object, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the known name nearest to `name`, or else lists them all."""
    by_lower_case = {option.lower(): option for option in known}
    close = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if close:
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    return otherwise or f"Choose from: {', '.join(by_lower_case.values())}."
