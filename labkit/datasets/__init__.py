"""Readers of data sets."""

from labkit.datasets.hotpotqa import read_hotpotqa

__all__ = ["read_hotpotqa"]
