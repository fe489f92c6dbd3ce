"""The experiments of maze_uncertainty.py."""
