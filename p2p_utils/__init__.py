"""Commands that work on any script or run directory: `p2p-sweep` and `p2p-plot`. No script imports this package."""
