"""Scores and reward terms, as pure functions."""

from labkit.rewards.qa import exact_match, f1

__all__ = ["exact_match", "f1"]
