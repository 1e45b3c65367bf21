"""What is planned, exported and checked agrees with the run."""

import json

import pytest

import turnahead as kit
from tests.conftest import define_tiny
from turnahead.workflows.execution import execute_run


def test_plan_scales_a_timing_by_the_settings(tiny):
    def get_cost(stage, values):
        return kit.plan(profile="tiny", out=tiny, set={"seed": 7, **values}).costs[stage]

    few, many = (get_cost("trees", {"trees.candidates": count}) for count in (3, 24))
    assert 6 < many.calls / few.calls <= 8
    assert get_cost("train", {"training.batch": 64}).seconds > get_cost("train", {"training.batch": 8}).seconds


def test_links_of_an_earlier_run_are_removed_and_its_adapters_kept(tiny_copy):
    adapter = (tiny_copy / "export" / "future-adapter").resolve()
    for values, expected in (({}, True), ({"seed": 7}, False)):
        execute_run(define_tiny(tiny_copy, values), ["prepare"])
        assert any((tiny_copy / "export").iterdir()) is expected
    assert (adapter / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("field", ["manifest", "training", "calls"])
def test_results_without_provenance_do_not_pass(field, tiny, tmp_path):
    (tmp_path / "results.json").write_text(json.dumps(json.loads((tiny / "results.json").read_text()) | {field: {}}))
    assert (kit.load(tiny).status, kit.load(tmp_path).status) == (0, 3)
