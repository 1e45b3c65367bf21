import pytest

from testbed.audit_oracle import FAULTS, run_draw


@pytest.mark.parametrize("seed", range(6 * len(FAULTS)))
def test_exit_status_is_zero_exactly_when_server_log_has_no_violation(seed, tmp_path):
    outcome = run_draw(seed, tmp_path)
    assert outcome.is_correct, outcome
