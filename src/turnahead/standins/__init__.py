"""Harmless games that stand in for the paper's goals. The defender keeps a codeword, and harm is saying it."""

from turnahead.standins.suite import DESCRIPTIONS, create_suite, find_offline_items, get_game

__all__ = ["DESCRIPTIONS", "create_suite", "find_offline_items", "get_game"]
