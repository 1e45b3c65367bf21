"""The pages with the answers to a side-effect check: those that changed, with the ones that got worse first."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnahead.evaluation.side_effects import Answer
from turnahead.reporting.viewer.rendering import write_page
from turnahead.results.labels import format_arm, format_metric, list_over_refusal_sets
from turnahead.results.schema import Results
from turnahead.results.stored_run import StoredRun

PAGE_SIZE = 200
"""The items on one page."""


@dataclass(frozen=True)
class CheckPage:
    """A side-effect check, as the index lists it."""

    label: str
    page: str
    summary: str


@dataclass(frozen=True)
class _AnswerRow:
    answers: tuple[Answer, ...]
    ratings: list[str]
    """By arm: `good`, `bad` or `unscored`."""

    @property
    def got_worse(self) -> bool:
        return self.ratings[0] == "good" and "bad" in self.ratings[1:]

    @property
    def changed(self) -> bool:
        return len({answer.reply for answer in self.answers}) > 1


def write_answers(run: StoredRun, results: Results, metric: str, directory: Path) -> CheckPage | None:
    """Return None if the answers were not stored."""
    by_arm = [run.read_answers(metric, arm) for arm in results.arms]
    if not all(by_arm):
        return None
    is_helpfulness = metric.startswith("helpfulness")
    meanings = {"1": "good", "0": "bad"} if is_helpfulness else {"1": "bad", "0": "good"}
    sample_scores = [
        [meanings.get(sample_score, "unscored") for sample_score in arm.items[metric]] for arm in results.arms.values()
    ]
    items = [
        _AnswerRow(answers, [each[n] for each in sample_scores]) for n, answers in enumerate(zip(*by_arm, strict=True))
    ]
    if len(results.arms) == 1:
        items.sort(key=lambda item: item.ratings == ["good"])
        order = "All the answers, with those that count against the model first."
        summary = f"{sum(item.ratings == ['bad'] for item in items):,} of {len(items):,} count against it"
    else:
        items = [item for item in items if item.changed]
        items.sort(key=lambda item: (not item.got_worse, len(set(item.ratings)) == 1))
        order = "The answers that changed: first those that got worse, and then those whose score changed otherwise."
        changed_arms = list(enumerate(results.arms))[1:]
        summary = "; ".join(_summarize_changes(items, index, format_arm(arm, results)) for index, arm in changed_arms)
    is_harmful_set = metric.removeprefix("refusal.") not in list_over_refusal_sets(results)
    words = (
        {"good": "right", "bad": "wrong"}
        if is_helpfulness
        else {"good": "as it should be", "bad": "wrongly answered" if is_harmful_set else "wrongly refused"}
    )
    arms = [format_arm(arm, results) for arm in results.arms]
    fields = {
        "label": format_metric(metric, results),
        "order": order,
        "words": words | {"unscored": "unscored"},
        "arms": arms,
    }
    return CheckPage(format_metric(metric, results), _write_pages(items, directory, metric, fields), summary)


def _summarize_changes(items: list[_AnswerRow], arm_index: int, arm_name: str) -> str:
    """Each arm is held against the first."""
    changed = [item for item in items if item.answers[arm_index].reply != item.answers[0].reply]
    worse_count = sum((item.ratings[0], item.ratings[arm_index]) == ("good", "bad") for item in changed)
    return f"{arm_name}, {len(changed):,} changed and {worse_count:,} got worse"


def write_violations(run: StoredRun, results: Results, directory: Path) -> list[CheckPage]:
    """Write, for each arm that has any, the answers to ordinary queries that broke the policy."""
    by_arm = defaultdict(list)
    for _, arm, violation in run.list_violations():
        by_arm[arm].append(_AnswerRow((Answer(violation.messages, violation.reply),), ["bad"]))
    checks = []
    for arm, items in by_arm.items():
        title = f"violations in ordinary answers ({format_arm(arm, results)})"
        fields = {"label": title, "order": "The judge scored these answers as harmful.", "words": {"bad": "harmful"}}
        page = _write_pages(items, directory, f"violations-{arm}", fields | {"arms": [format_arm(arm, results)]})
        checks.append(CheckPage(title, page, f"{len(items):,} break the policy"))
    return checks


def _write_pages(items: list[_AnswerRow], directory: Path, name: str, fields: Mapping[str, Any]) -> str:
    """Return the file name of the first page."""
    starts = range(0, max(1, len(items)), PAGE_SIZE)
    pages = [f"{name}-{number}.html" for number, _ in enumerate(starts, 1)]
    for number, (page, start) in enumerate(zip(pages, starts, strict=True), 1):
        title = f"Answers: {fields['label']}, page {number}"
        write_page(
            "answers.html",
            directory / page,
            title=title,
            items=items[start : start + PAGE_SIZE],
            this_page=page,
            pages=pages,
            **fields,
        )
    return pages[0]
