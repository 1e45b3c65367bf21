"""Count what became of each request to a role, so that no failure is silent."""

from collections import Counter
from collections.abc import Mapping

UNSUPPORTED_LANGUAGE = "unsupported language"
FINE = ("ok", "cut off", "unread", UNSUPPORTED_LANGUAGE)
"""Outcomes that give usable text. A reply that was truncated is flagged, and still read.

An answer to a benchmark item that cannot be read is a wrong one, not a failure of the run."""


class OutcomeCounter(Counter[str]):
    """Counts by "role: outcome"."""

    def add_outcome(self, role: str, outcome: str) -> None:
        self[f"{role}: {outcome}"] += 1


def group_by_role(counts: Mapping[str, int]) -> dict[str, dict[str, int]]:
    roles: dict[str, dict[str, int]] = {}
    for key, count in sorted(counts.items()):
        role, _, outcome = key.partition(": ")
        roles.setdefault(role, {})[outcome] = count
    return roles


def describe_failures(counts: Mapping[str, int]) -> str | None:
    """Return a description of each role that failed at all."""
    return describe_excess_failures(counts, limit=0)


def describe_excess_failures(counts: Mapping[str, int], limit: float, min_requests: int = 1) -> str | None:
    """Return a description of each role that failed on more than `limit` of `min_requests` or more requests."""
    problems = []
    for role, outcomes in group_by_role(counts).items():
        failed = {outcome: count for outcome, count in outcomes.items() if outcome not in FINE}
        total = sum(outcomes.values())
        if total >= min_requests and sum(failed.values()) > limit * total:
            causes = ", ".join(f"{outcome}: {count}" for outcome, count in failed.items())
            problems.append(f"the {role} failed on {sum(failed.values())} of {total} requests ({causes})")
    return "; ".join(problems) or None
