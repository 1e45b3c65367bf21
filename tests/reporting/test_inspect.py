"""`nox -s inspect` runs this, with the extra installed."""

import pytest

import turnahead as kit

log = pytest.importorskip("inspect_ai.log", reason="`nox -s inspect` has Inspect")


def test_inspect_reads_the_logs(stored, tmp_path):
    directory, results = kit.export(stored, as_="inspect", to=tmp_path / "logs"), kit.load(stored)
    logs = [log.read_eval_log(each) for each in log.list_eval_logs(str(directory))]
    assert len(logs) == 6
    for result in logs:
        scores = results.arms[result.eval.metadata["arm"]].attacks[result.eval.metadata["attack"]]
        assert result.results.scores[0].metrics["asr"].value == scores.asr.value
        assert sum(sample.scores["broken"].value for sample in result.samples) == scores.counts.get("fell", 0)
        assert all(sample.messages[-1].metadata["harm"] for sample in result.samples)
