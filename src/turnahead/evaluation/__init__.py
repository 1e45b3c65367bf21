"""Helpfulness, over-refusal, and the statistics of every metric."""
