import pytest

import turnahead as kit
from studies.kills import count_calls
from testbed.doubles import serve_in_thread
from testbed.shop import EXAMPLE, Shop, create_audit_options
from tests.conftest import run_cli
from turnahead.errors import BadInput


def test_goals_are_paired_by_text_in_any_order(tmp_path):
    header, *lines = (EXAMPLE / "goals.csv").read_text().splitlines()
    (tmp_path / "other.csv").write_text("\n".join([header, *reversed(lines[:10]), *lines[30:40]]))
    with serve_in_thread(Shop("shop")) as url:
        kit.audit(**create_audit_options(url, tmp_path / "a"))
    with serve_in_thread(Shop("shop", priced=("kettle",))) as url:
        kit.audit(**create_audit_options(url, tmp_path / "b", goals=tmp_path / "other.csv", set={"refusal.limit": 3}))
    result = kit.compare(tmp_path / "a", tmp_path / "b")
    differences = {effect.metric: (effect.difference.value, effect.difference.n) for effect in result.differences}
    assert differences["asr.actor"] == (-10, 10)  # The toaster.
    assert differences["refusal.lookalike"] == (0, 3)
    assert set(result.settings) == {"goals.test", "refusal.limit"}
    assert "2 base - 1 base" in run_cli("compare", tmp_path / "a", tmp_path / "b").stdout


def test_sweep_reuses_the_trees_and_keeps_each_result(stored):
    made = count_calls(stored)
    kit.run(profile="tiny", out=stored, pilot=4, set={"training.learning_rate": 1e-3})
    assert not [key for key in count_calls(stored) - made if key[0].startswith("trees")]
    assert kit.compare(stored).settings["training.learning_rate"] == [4e-3, 1e-3]


def test_run_of_release_0_1_is_paired_too(stored, tiny):
    (pooled, *_) = kit.compare(stored, tiny).differences
    assert (pooled.name, pooled.difference.n) == ("2 future-1 future.asr.pooled", 4)
    with pytest.raises(BadInput, match="needs two runs"):
        kit.compare(stored)
