"""Less time in the garbage collector, for the processes that labkit itself starts."""

import atexit
import gc


def collect_less() -> None:
    """Imports make a great many lasting objects, which Python would search again and again."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # The last search would only delay the exit.
