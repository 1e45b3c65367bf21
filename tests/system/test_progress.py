import time

import pytest

from tests.conftest import define_tiny, list_units
from turnahead.pipeline.unit_context import UnitContext
from turnahead.system.progress import RateEstimator, track_progress
from turnahead.workflows.execution import build_workflow, execute_run


def test_no_estimate_is_given_without_enough_samples():
    pace = RateEstimator(100_000)
    for second in range(60):
        pace.add_sample(second, second)
        assert pace.estimate_remaining_seconds() is None


@pytest.mark.parametrize("replayed", [0, 500])
def test_estimate_ignores_slow_start_and_replay(replayed):
    pace = RateEstimator(replayed + 1020)
    pace.add_sample(0, 0)
    for second in range(1, 21):
        pace.add_sample(second, replayed + second)
    for second in range(1, 31):
        pace.add_sample(20 + second, replayed + 20 + 10 * second)
    assert pace.estimate_remaining_seconds() == pytest.approx(70)


def test_estimate_excludes_loading_time(monkeypatch, capsys):
    now, loading = 0.0, 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with track_progress("trees", 300, loading_seconds=lambda: loading) as advance:
        for second in range(200):
            if second % 50 == 0:
                now, loading = now + 600, loading + 600
            now += 1
            advance(1)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "trees: 0%"
    assert "trees: 50%, about 2.5 min of work left" in lines


@pytest.mark.parametrize(("stage", "slack"), [("trees", 0.05), ("attacks", 0)])
def test_skipped_replies_advance_progress_immediately(tiny_copy, monkeypatch, stage, slack):
    run, counted = define_tiny(tiny_copy), []
    monkeypatch.setattr(UnitContext, "count_replies", lambda context, reply_count: counted.append(reply_count))
    for unit in list_units(run, stage):
        unit.result.unlink()
    execute_run(run, [stage])
    ((built,),) = (step.stages for step in build_workflow(run).select_steps([stage]))
    max_replies = built.get_size(run.context) * built.get_max_replies(run.context)
    assert (1 - slack) * max_replies <= sum(counted) <= max_replies
