"""Check a stand-in on seeds that its expected results never saw. Usage: PROFILE [COUNT [DTYPE]]."""

import sys

from studies.common import FRESH_SEEDS, compute_pooled_asr, define_study_run, finish_run, report_study

if __name__ == "__main__":
    profile, count, dtype = (sys.argv[1:] + ["tiny", "10", ""][len(sys.argv) - 1 :])[:3]
    found = {}
    for seed in FRESH_SEEDS[: int(count)]:
        results = finish_run(define_study_run(profile, seed, {"models.defender.dtype": dtype} if dtype else {}))
        verdict = results.verdict
        asr = {arm: round(compute_pooled_asr(results, arm), 1) for arm in results.arms}
        found[seed] = {"outcome": verdict.outcome, "outside": verdict.outside, **asr}
    passed = sum(each["outcome"] == "passed" for each in found.values())
    report_study(f"seeds-{profile}{dtype}", found, passed >= 0.9 * len(found))
