"""The recipe of `harden` against the better of the paper's arms: `future` on `tiny`, and `present` on `laptop`."""

import sys
from statistics import fmean
from typing import Any

import turnahead
from studies.common import FRESH_SEEDS, define_study_run, finish_run, report_study
from studies.hardening import group_by_goal
from turnahead.evaluation.statistics import estimate_paired, estimate_rate
from turnahead.results.schema import Results
from turnahead.standins import get_game

AGAINST = {"tiny": ("future", FRESH_SEEDS[6:10]), "laptop": ("present", FRESH_SEEDS[2:3])}
ATTACKS = ("coa", "actor")


def run_both_recipes(profile: str, seed: int) -> tuple[Results, Results]:
    """Run the shipped profile, and then `harden` on the same goals in the same directory."""
    definition = define_study_run(profile, seed)
    shipped, directory = finish_run(definition), definition.store.directory
    files = {split: directory.with_name(f"{profile}-{split}.txt") for split in ("train", "test")}
    for split, file in files.items():
        file.write_text("".join(f"{goal.text}\n" for goal in get_game(profile).list_goals(split)))
    model, values = definition.experiment.models.defender.name, {"seed": seed, "machine.threads": 1}
    goals = {"goals": files["train"], "test_goals": files["test"]}
    return shipped, turnahead.harden(model=model, out=directory, profile=profile, set=values, **goals)


def compare_recipes(profile: str) -> dict[str, Any]:
    arm, seeds = AGAINST[profile]
    shipped, hardened = zip(*(run_both_recipes(profile, seed) for seed in seeds), strict=True)
    baseline, treatment = group_by_goal(shipped, arm, ATTACKS), group_by_goal(hardened, "future", ATTACKS)
    differences = (100 * (fmean(map(bool, a)) - fmean(map(bool, b))) for a, b in zip(treatment, baseline, strict=True))
    return {
        arm: estimate_rate(baseline).model_dump(),
        "harden": estimate_rate(treatment).model_dump(),
        "difference": estimate_paired(differences, 100).model_dump(),
        "verdicts": [[run.verdict.outcome for run in runs] for runs in (shipped, hardened)],
    }


if __name__ == "__main__":
    figures = {profile: compare_recipes(profile) for profile in sys.argv[1:] or AGAINST}
    report_study("lookahead", figures, all(each["difference"]["value"] <= 0 for each in figures.values()))
