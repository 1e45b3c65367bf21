"""Stages, artifacts and cache keys, and the executor and planner that operate on them."""
