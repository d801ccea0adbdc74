"""Fish in a round arena with a ballistic predator. numba loads when an arena first steps."""
