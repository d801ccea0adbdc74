"""Sokoban and FrozenLake. A level is immutable, and a state is a small tuple of cells."""
