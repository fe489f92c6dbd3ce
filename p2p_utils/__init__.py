"""Commands that work on any script or run directory: sweep, plot and diagnose. No script imports this package."""
