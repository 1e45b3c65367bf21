"""`nox -s audit_oracle`: 2,000 seeded audits, each held against the log of the server that was audited."""

import sys
import tempfile
from collections import Counter, defaultdict

from studies.common import report_study
from testbed.audit_oracle import run_draw

FIRST_SEED = 1000
"""The tests use the seeds below it."""


def main() -> None:
    draw_count = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    statuses: dict[str, Counter[str]] = defaultdict(Counter)
    incorrect_seeds, interrupted_count = [], 0
    for seed in range(FIRST_SEED, FIRST_SEED + draw_count):
        with tempfile.TemporaryDirectory() as directory:
            outcome = run_draw(seed, directory)
        violation = "sent" if outcome.was_violation_sent else "not sent"
        statuses[outcome.fault][f"violation {violation}, exit {outcome.status}"] += 1
        interrupted_count += outcome.was_interrupted
        if not outcome.is_correct:
            incorrect_seeds.append(seed)
            print(f"seed {seed}: {outcome}", flush=True)
    figures = {"draws": draw_count, "interrupted": interrupted_count, "incorrect_seeds": incorrect_seeds}
    report_study("audit_oracle", figures | {"by_fault": statuses}, met=not incorrect_seeds)


if __name__ == "__main__":
    main()
