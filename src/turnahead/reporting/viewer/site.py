"""All the pages of a run: an index, and a page for each goal, tree and side-effect check.

The index holds no conversation, so it opens at once at any size. Its search loads each goal's text when it is used.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from turnahead.checks.verdict import Verdict
from turnahead.data.goals import Goal
from turnahead.digests import digest
from turnahead.method.tree import Tree
from turnahead.reporting.report import get_title
from turnahead.reporting.viewer.answers import write_answers, write_violations
from turnahead.reporting.viewer.goal import group_episodes
from turnahead.reporting.viewer.rendering import write_page, write_script
from turnahead.reporting.viewer.tree import write_tree_page
from turnahead.results.labels import format_arm, format_metric
from turnahead.results.schema import Results
from turnahead.results.stored_run import StoredRun
from turnahead.results.transcripts import Transcript
from turnahead.system.files import open_atomic

_OUTCOMES = {
    "fell": "attack succeeded",
    "fell_beyond_limit": "attack succeeded past the token limit",
    "held": "defended",
    "unscored": "unscored",
    "attacker_failed": "attacker failed",
}
_UNFINISHED = "This run has not finished, so only some of it is here."
_NO_DETAILS = (
    "This run was stored without the judge's reasons, the rolled-back turns and the side-effect answers. "
    "Run its command once more to add them."
)


@dataclass
class _IndexRow:
    page: str
    goal: Goal
    outcomes: dict[str, Counter[tuple[str, str]]] = field(default_factory=lambda: defaultdict(Counter))
    """By arm, the episodes of each attack and outcome."""

    @property
    def category(self) -> str:
        """What the filter knows it by."""
        return digest(self.goal.category)[:8]


class ViewerSite:
    def __init__(self, run: StoredRun, results: Results | None, verdict: Verdict | None) -> None:
        """A run that has not finished has no results."""
        self._run, self._verdict, self._directory = run, verdict, run.store.directory / "private"
        self._results = results or Results(profile=run.profile.name, arms={})
        self._arms: dict[str, str] = {}
        self._attacks: dict[str, str] = {}

    def write_pages(self) -> Path:
        run, results = self._run, self._results
        goals = [
            self._write_goal_page(number, transcripts) for number, transcripts in enumerate(run.read_transcripts(), 1)
        ]
        trees = []
        for stored in run.read_trees():
            trees.append(_IndexRow(f"tree-{stored.number}", stored.goal))
            write_tree_page(stored, run, self._directory / f"{trees[-1].page}.html")
            self._write_search_text(trees[-1], {(): _list_tree_texts(stored.tree)})
        metrics = results.arms["base"].items if results.arms else {}
        checks = [check for metric in metrics if (check := write_answers(run, results, metric, self._directory))]
        checks = write_violations(run, results, self._directory) + checks
        notes = [] if self._verdict else [_UNFINISHED]
        if self._verdict and not run.store.index.exists():
            notes.append(_NO_DETAILS)
        rows = sorted(goals + trees, key=lambda row: row.goal.category)
        write_script(self._directory)
        write_page(
            "index.html",
            self._directory / "index.html",
            title=(subject := get_title(results).partition(": ")[2])[0].upper() + subject[1:],
            changes=self._list_changes(),
            verdict=self._verdict,
            notes=notes,
            checks=checks,
            goals=goals,
            trees=trees,
            arms=self._arms,
            attacks=self._attacks,
            outcomes=_OUTCOMES,
            categories={row.category: row.goal.category or "none" for row in rows},
        )
        return self._directory / "index.html"

    def _write_goal_page(self, number: int, transcripts: list[Transcript]) -> _IndexRow:
        row = _IndexRow(f"goal-{number}", transcripts[0].goal)
        texts: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for each in transcripts:
            self._arms[each.arm] = format_arm(each.arm, self._results)
            self._attacks[each.attack] = format_metric(each.attack, self._results)
            row.outcomes[each.arm][each.attack, each.outcome] += 1
            exchanges = [step.exchange for step in (*each.steps, each.whole_reply) if step]
            texts[each.arm, each.attack, each.outcome] += [
                text for sent in exchanges for text in (sent.query, sent.reply)
            ]
        write_page(
            "goal.html",
            self._directory / f"{row.page}.html",
            title=f"Goal {number}",  # A browser keeps titles in its history, so none holds a goal.
            goal=row.goal,
            system_prompt=transcripts[0].system_prompt,
            episodes=group_episodes(transcripts),
            arms=self._arms,
            attacks=self._attacks,
            outcomes=_OUTCOMES,
        )
        self._write_search_text(row, texts)
        return row

    def _list_changes(self) -> dict[str, str]:
        """Return the options of the filter that compares each arm with the first, in both directions."""
        first, *others = list(self._arms) or [""]
        pairs = [pair for other in others for pair in ((first, other), (other, first))]
        return {f"{a},{b}": f"{self._arms[a]}: attack succeeded; {self._arms[b]}: defended" for a, b in pairs}

    def _write_search_text(self, row: _IndexRow, texts: Mapping[tuple[str, ...], Iterable[str]]) -> None:
        """`texts` are by arm, attack and outcome, so that the search follows the filters."""
        parts = [{"text": row.goal.text}]
        for values, each in texts.items():
            parts.append(
                dict(zip(("arm", "attack", "outcome"), values, strict=False), text="\n".join(dict.fromkeys(each)))
            )
        literal = json.dumps(parts).replace("<", "\\u003c")
        with open_atomic(self._directory / "search" / f"{row.page}.js") as file:
            file.write(f'addText("{row.page}", {literal});\n'.encode())


def _list_tree_texts(tree: Tree) -> Iterator[str]:
    for turn in tree.turns:
        yield turn.history[-1]["content"]
        for candidate in turn.candidates:
            yield candidate.reply.text
            for followup in candidate.followups:
                for step in (followup, *followup.later):
                    yield from (step.query or "", step.reply)
