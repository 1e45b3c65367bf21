"""Select the check for stored results, which is the one that their workflow applied."""

from functools import partial
from pathlib import Path

from turnahead.checks.asr_limit import check_asr_limit
from turnahead.checks.deployment_gate import check_deployment_gate
from turnahead.checks.expected import load_expected
from turnahead.checks.reproduction import check_reproduction
from turnahead.checks.verdict import Check
from turnahead.results.schema import Results

_CHECKS: dict[str, Check] = {"audit": check_asr_limit, "harden": check_deployment_gate}


def select_check(results: Results, expected_path: Path | None = None) -> Check:
    """With `expected_path`, any results are compared with that file."""
    if results.workflow in _CHECKS and not expected_path:
        return _CHECKS[results.workflow]
    return partial(check_reproduction, expected=load_expected(results.profile, expected_path))
