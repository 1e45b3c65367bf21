"""Record a stand-in's expected results. Run it only after a deliberate change to the game or the method."""

import sys

from studies.common import define_study_run, finish_run
from turnahead import get_bundled_path
from turnahead.checks.expected import record_expected

SEEDS = {"tiny": range(1, 21), "laptop": range(1, 6)}
# `tiny` is the positive control of looking ahead. Nothing is planted in `laptop`, which shows only that training works.
PRIMARY = {"tiny": "future-present.asr.pooled", "laptop": "future-base.asr.pooled"}

if __name__ == "__main__":
    for profile in sys.argv[1:] or SEEDS:
        expected = record_expected(
            [finish_run(define_study_run(profile, seed)) for seed in SEEDS[profile]], PRIMARY[profile]
        )
        (get_bundled_path("expected_results") / f"{profile}.json").write_text(expected.model_dump_json(indent=1) + "\n")
