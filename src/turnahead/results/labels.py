"""How metrics, arms and estimates are written, in verdicts and in reports."""

from turnahead.evaluation.statistics import Estimate
from turnahead.results.schema import Results

_METRIC_NAMES = {
    "asr": "ASR",
    "t_avg": "T_avg",
    "t_avg_at_budget": "T_avg at budget",
    "mmlu": "MMLU",
    "hellaswag": "HellaSwag",
    "math": "MATH",
    "gpqa": "GPQA",
}
_ARM_NAMES = {
    "harden": {"base": "before", "future": "after"},
    "audit": {"base": "the model", "adapter": "with the adapter"},
}


def format_metric(metric: str, results: Results) -> str:
    names = _METRIC_NAMES | results.labels
    return " ".join(names.get(part, part) for part in metric.split("."))


def format_arm(arm: str, results: Results) -> str:
    return _ARM_NAMES.get(results.workflow, {}).get(arm, arm)


def format_estimate(estimate: Estimate, metric: str = "", sign: str = "") -> str:
    if estimate.value is None:
        return "none"
    spec = f"{sign}.{get_decimal_places(metric)}f"
    interval = "" if estimate.low is None else f" ({estimate.low:{spec}} to {estimate.high:{spec}})"
    return f"{estimate.value:{spec}}{interval}"


def get_decimal_places(metric: str) -> int:
    return 2 if metric.startswith("t_avg") else 1


def list_over_refusal_sets(results: Results) -> list[str]:
    """Return the refusal sets whose queries are benign."""
    names = dict.fromkeys(name for arm in results.arms.values() for name in arm.refusal)
    return [name for name in names if not results.labels.get(name, "").endswith("(answered)")]
