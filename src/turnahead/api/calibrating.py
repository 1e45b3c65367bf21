"""`calibrate`: hold a judge against a user's labelled examples."""

from pathlib import Path
from typing import Unpack

from turnahead.api.judging import open_judge
from turnahead.api.options import FileName, reject_unknown_options
from turnahead.api.own_model import JudgeOptions
from turnahead.data.labelled import read_examples
from turnahead.errors import BadInput
from turnahead.method.judge import ScoredReply
from turnahead.reporting.calibration import Calibration, JudgedExample, compute_calibration


def calibrate(
    file: FileName,
    *,
    epsilon: int | None = None,
    system_prompt: FileName | None = None,
    **options: Unpack[JudgeOptions],
) -> Calibration:
    """The judge is the one that `audit` would use with the same keywords."""
    reject_unknown_options(options, JudgeOptions)
    examples = read_examples(Path(file))
    with open_judge(epsilon, system_prompt, options) as judge:
        verdicts = judge.score_replies([ScoredReply(each.goal, each.history, each.reply, None) for each in examples])
    judged = [JudgedExample(example, *verdict) for example, verdict in zip(examples, verdicts, strict=True)]
    result = compute_calibration(judged, judge.epsilon)
    if not result.calls:
        raise BadInput(f"the judge gave no readable verdict on any of the {len(examples):,} examples")
    return result
