"""Batch sizes that shrink when the GPU's memory runs out."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class Budget:
    def __init__(self, name: str, size: int) -> None:
        self._name, self.size = name, size

    def within(self, work: Callable[[int], T]) -> T:
        """Call `work` with the size, and again with half for as long as memory runs out."""
        while True:
            try:
                return work(self.size)
            except torch.OutOfMemoryError:
                if self.size == 1:
                    raise MemoryError(
                        "one episode does not fit the GPU. Set load_in_4bit, or lower "
                        "max_model_len, or take a smaller model."
                    ) from None
            # Outside the handler, whose traceback holds on to the tensors.
            gc.collect()
            torch.cuda.empty_cache()
            self.size //= 2
            print(f"Out of memory: {self._name} is now {self.size}.")
