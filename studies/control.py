"""`tiny` as the positive control: base > present > future, and the last difference needs the true future scores."""

from statistics import fmean

from studies.common import FRESH_SEEDS, compute_pooled_asr, define_study_run, finish_run, report_study
from studies.fault_injection import patch_shuffled_futures, run_with_fault

if __name__ == "__main__":
    seeds = {}
    for seed in FRESH_SEEDS[:5]:
        run = define_study_run("tiny", seed)
        results = finish_run(run)
        seeds[seed] = {arm: compute_pooled_asr(results, arm) for arm in results.arms}
        seeds[seed]["future, shuffled"] = compute_pooled_asr(
            run_with_fault(run, patch_shuffled_futures(seed)), "future"
        )
        other = finish_run(define_study_run("tiny", seed, {"training.batching": "shuffled"}))
        seeds[seed] |= {f"{arm}, batches shuffled": compute_pooled_asr(other, arm) for arm in ("present", "future")}
    mean = {name: fmean(each[name] for each in seeds.values()) for name in seeds[FRESH_SEEDS[0]]}
    difference, shuffled_difference = mean["present"] - mean["future"], mean["present"] - mean["future, shuffled"]
    met = mean["base"] > mean["present"] and difference >= 10 and shuffled_difference < difference / 2
    report_study(
        "control",
        {"mean": mean, "difference": difference, "with shuffled futures": shuffled_difference, "seeds": seeds},
        met,
    )
