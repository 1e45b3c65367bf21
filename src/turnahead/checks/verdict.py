"""What a check returns."""

from collections.abc import Callable
from dataclasses import dataclass, field

from turnahead.checks.expected import Expected
from turnahead.results.effects import Effect, Finding
from turnahead.results.schema import Results, VerdictOutcome

EXIT_STATUSES: dict[VerdictOutcome, int] = {"passed": 0, "failed": 1, "inconclusive": 3}


@dataclass(frozen=True)
class LimitCheck:
    """One measure against its limit."""

    name: str
    outcome: VerdictOutcome
    message: str


@dataclass(frozen=True)
class Verdict:
    outcome: VerdictOutcome
    headline: str
    reasons: list[str]
    findings: list[tuple[Effect, Finding]]
    outside: tuple[str, ...] = ()
    """The cells that are beyond their tolerance."""
    claims: dict[str, str] = field(default_factory=dict)
    """The finding on each claim of a reproduction: `supported`, `contradicted`, `inconclusive` or `not tested`."""
    expected: Expected | None = None
    """What a reproduction was compared with."""
    limits: list[LimitCheck] = field(default_factory=list)

    @property
    def conclusion(self) -> str:
        """The headline without the findings on the claims, which precede it."""
        return self.headline.removeprefix("".join(f"{claim}: {finding}. " for claim, finding in self.claims.items()))

    @property
    def status(self) -> int:
        return EXIT_STATUSES[self.outcome]


type Check = Callable[[Results], Verdict]
