"""Pure functions from results to a verdict."""
