import json

import numpy as np
import pytest
from scipy import stats

from studies import paper_expected, power
from tests.conftest import run_cli
from turnahead.checks.expected import ALPHA, load_expected, record_expected
from turnahead.checks.reproduction import check_reproduction, list_changed_settings
from turnahead.config import profiles
from turnahead.errors import BadInput
from turnahead.results.schema import ArmScores, AttackScores, Results, get_public_settings, read_results

PAPER = load_expected("paper")


def create_paper_results(**sources):
    """Results with the paper's own figures, where the goals that fall in a safer arm fall in the others too."""
    cells, arms = {name: cell.value for name, cell in PAPER.cells.items()}, {}
    for arm in power.ARMS:
        source = sources.get(arm, arm)

        def create_scores(name, source=source):
            success_count, queries = round(2 * cells[f"{source}.asr.{name}"]), round(cells[f"{source}.t_avg.{name}"])
            return AttackScores.from_episodes(
                [[("fell", queries) if n < success_count else ("held", None)] for n in range(200)], 10
            )

        arms[arm] = ArmScores(attacks={name: create_scores(name) for name in power.ATTACKS})
        for metric in (name.removeprefix(f"{arm}.") for name in cells if name.startswith(f"{arm}.")):
            if metric.startswith(("helpfulness", "refusal")) and not metric.endswith("average"):
                arms[arm].add_items(metric, [n < 10 * cells[f"{arm}.{metric}"] for n in range(1000)])
    return Results(profile="paper", arms=arms, settings=get_public_settings(profiles.load_profile("paper").experiment))


def test_shipped_paper_file_is_what_its_derivation_gives():
    assert paper_expected.derive_expected() == PAPER
    assert (len(PAPER.cells), PAPER.cells["future.asr.coa"].value, PAPER.table4["future_only"].value) == (36, 72, 8524)


@pytest.mark.parametrize("name", ["tiny", "laptop"])
def test_recorded_results_belong_to_the_shipped_profile(name):
    settings = get_public_settings(profiles.load_profile(name).experiment)
    assert not list_changed_settings(Results(profile=name, arms={}, settings=settings), load_expected(name))


def test_papers_figures_reproduce():
    verdict = check_reproduction(create_paper_results(), PAPER)
    assert verdict.status == 0
    assert verdict.headline == (
        "The levels match: supported. Training lowers ASR: supported. "
        "Looking ahead beats the baseline: supported. Reproduced."
    )
    assert "another training seed" in verdict.reasons[-1]


def test_untrained_model_is_within_every_tolerance_and_does_not_pass():
    verdict = check_reproduction(create_paper_results(future="base", present="base"), PAPER)
    assert (verdict.status, verdict.outside) == (1, ())
    assert check_reproduction(create_paper_results(future="base", base="future"), PAPER).status == 1


def test_level_outside_its_tolerance_fails():
    results = create_paper_results()
    results.arms["future"].helpfulness["mmlu"] = results.arms["future"].helpfulness["gpqa"]
    assert check_reproduction(results, PAPER).status == 1


def test_missing_metrics_changed_settings_and_unscored_replies_never_pass():
    missing, changed, unscored, free = (create_paper_results() for _ in range(4))
    missing.arms["present"].refusal = {}
    changed.settings["trees.candidates"] = 4
    attack = unscored.arms["base"].attacks["coa"]
    attack.asr = attack.asr.model_copy(update={"unscored": 11})
    for results, cause in (
        (missing, "Missing"),
        (changed, "Changed settings: trees.candidates"),
        (unscored, "unscored"),
    ):
        verdict = check_reproduction(results, PAPER)
        assert verdict.status == 3
        assert cause in " ".join(verdict.reasons)
    free.settings |= {"seed": 9, "attacks.repeats": 10}
    assert check_reproduction(free, PAPER).status == 0


def test_leaving_out_a_task_is_inconclusive_and_not_a_failure():
    results = create_paper_results()
    results.settings["helpfulness.tasks"] = ["mmlu", "hellaswag", "math"]
    for arm in results.arms.values():
        del arm.helpfulness["gpqa"]
    assert check_reproduction(results, PAPER).status == 3


def test_stand_in_never_says_reproduced(tiny):
    done = run_cli("check", tiny / "results.json")
    assert done.returncode == 0, done.stdout
    assert done.stdout.endswith("The stand-in passed. The paper was not tested.\n")
    assert "reproduced" not in done.stdout.lower()
    posing = read_results(tiny / "results.json").model_copy(update={"profile": "paper"})
    assert check_reproduction(posing, PAPER).status == 3


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 2, "profile": "tiny", "arms": {}}'])
def test_invalid_results_file_is_status_2(tmp_path, text):
    (tmp_path / "results.json").write_text(text)
    done = run_cli("check", tmp_path / "results.json")
    assert done.returncode == 2
    assert "is not a results.json" in done.stderr


def test_results_with_nothing_but_the_fixed_fields_are_inconclusive(tiny, tmp_path):
    arms = json.loads((tiny / "results.json").read_text())["arms"]
    for arm in arms.values():
        arm["attacks"] = {
            name: {key: attack[key] for key in ("asr", "t_avg")} for name, attack in arm["attacks"].items()
        }
    (tmp_path / "results.json").write_text(json.dumps({"format": 1, "profile": "tiny", "arms": arms}))
    assert run_cli("check", tmp_path / "results.json").returncode == 3
    assert run_cli("report", tmp_path).returncode == 0


def test_recorded_tolerances_hold_for_new_runs_of_the_same_kind():
    truth, rng = {name: cell.value for name, cell in PAPER.cells.items()}, np.random.default_rng(0)
    missed = 0
    for _ in range(10):
        runs = [power.simulate_first_analysis(truth, 1, {"seed": seed}, rng) for seed in range(40)]
        expected = record_expected(runs[:20])
        missed += sum(bool(check_reproduction(run, expected).outside) for run in runs[20:])
    assert missed <= stats.binom.ppf(0.99, 200, ALPHA)
    with pytest.raises(BadInput, match="different seeds"):
        record_expected([runs[0]] * 3)
