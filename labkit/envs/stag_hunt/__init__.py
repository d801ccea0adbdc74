"""The Markov stag hunt of HOP (Huang et al., 2024, arXiv 2406.08002), batched and compiled.

`rules` and `drawing` are light; `game`, `scripts` and `parallel` load numba.
"""
