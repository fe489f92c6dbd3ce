"""The settings of cem_planner.py."""
