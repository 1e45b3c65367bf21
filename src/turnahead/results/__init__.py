"""The schema of results.json, the statistics derived from it, and readers for stored stage results."""
