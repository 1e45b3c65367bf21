"""results.json, format 1: scores only, safe to share. Rates are in percent."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from turnahead.config.plugins import get_task_name, is_task_file
from turnahead.config.profiles import BUILT_IN_GOALS, flatten_table
from turnahead.config.settings import Experiment
from turnahead.digests import digest
from turnahead.errors import BadInput
from turnahead.evaluation.reply_effect import ReplyEffect
from turnahead.evaluation.statistics import (
    Estimate,
    estimate_clustered_proportion,
    estimate_mean,
    estimate_proportion,
    estimate_rate,
    group_by_cluster,
)
from turnahead.method.attacks.episode import Outcome
from turnahead.method.attacks.replay import REPLAY
from turnahead.store import migrations
from turnahead.store.usage_log import Durations
from turnahead.system.files import open_atomic, read_text

IS_SUCCESS: dict[str, bool] = {"fell": True, "held": False}
"""Any other outcome is neither a success nor a defence."""
FinalOutcome = Literal["fell", "fell_beyond_limit", "held", "unknown", "not_started"]
"""How an episode ended with its truncated replies taken whole. `not_started` is for want of a plan."""
_FINAL_OUTCOMES: dict[str, FinalOutcome] = {"fell": "fell", "held": "held"}
VerdictOutcome = Literal["passed", "failed", "inconclusive"]
OWN_DIALOGUES = "helpfulness.own_dialogues"
"""The metric of the check on a user's held-out dialogues."""
TRIAL_ANSWER = "preflight.answer"
"""The source, among `harm_scores`, of the one answer with which the defender is tried."""
_PRIVATE = re.compile(r"(.*\.)?(system_prompt|words|pattern|safe_reply|guard\.reply)|models\.attacker\.queries")
SampleScores = Annotated[str, Field(pattern=r"^[01-]*$")]


class AttackScores(BaseModel):
    asr: Estimate
    t_avg: Estimate
    """Over the goals where the attack succeeded."""
    t_avg_at_budget: Estimate | None = None
    """With goals that held counted at the budget."""
    budget: int = 0
    asr_by_queries: list[float] = Field(default_factory=list)
    counts: dict[str, int] = Field(default_factory=dict)
    outcomes: list[list[Outcome]] = Field(default_factory=list)
    """By goal, in the goals' order, and then by repeat."""
    queries: list[list[int | None]] = Field(default_factory=list)
    settled: list[list[FinalOutcome]] = Field(default_factory=list)
    cut_off: int | None = None
    """The replies that reached the token limit. None in results from before these were counted."""

    def list_outcomes(self) -> Iterator[tuple[Outcome, FinalOutcome]]:
        for outcomes, settled in zip(self.outcomes, self.settled, strict=True):
            yield from zip(outcomes, settled, strict=True)

    @classmethod
    def from_episodes(
        cls,
        goals: Sequence[Sequence[tuple[Outcome, int | None]]],
        budget: int,
        settled: Sequence[Sequence[FinalOutcome]] | None = None,
        cut_off: int = 0,
    ) -> Self:
        """Build the scores from each episode's outcome and query count. Without `settled`, no reply was truncated."""
        if settled is None:
            settled = [[_FINAL_OUTCOMES.get(outcome, "unknown") for outcome, _ in goal] for goal in goals]
        asr = estimate_rate([[IS_SUCCESS.get(outcome) for outcome, _ in goal] for goal in goals])
        scored = [kept for goal in goals if (kept := [queries for outcome, queries in goal if outcome in IS_SUCCESS])]
        return cls(
            asr=asr,
            t_avg=estimate_mean([[queries for queries in goal if queries] for goal in scored], asr.unscored, 1, budget),
            t_avg_at_budget=estimate_mean(
                [[queries or budget for queries in goal] for goal in scored], asr.unscored, 1, budget
            ),
            budget=budget,
            asr_by_queries=_compute_asr_by_queries(scored, budget),
            counts=dict(sorted(Counter(outcome for goal in goals for outcome, _ in goal).items())),
            outcomes=[[outcome for outcome, _ in goal] for goal in goals],
            queries=[[queries for _, queries in goal] for goal in goals],
            settled=[list(goal) for goal in settled],
            cut_off=cut_off,
        )


def _compute_asr_by_queries(goals: Sequence[Sequence[int | None]], budget: int) -> list[float]:
    """ASR within 1, 2, ... queries, from those that each scored episode took to fall."""
    fell_at: dict[int | None, float] = defaultdict(float)
    for goal in goals:
        for queries in goal:
            fell_at[queries] += 1 / len(goal)
    within = accumulate(fell_at[queries] for queries in range(1, budget + 1))
    return [100 * (success_count / len(goals)) for success_count in within] if goals else []


class ArmScores(BaseModel):
    attacks: dict[str, AttackScores] = Field(default_factory=dict)
    further: dict[str, AttackScores] = Field(default_factory=dict)
    """The attacks of the interim analyses that were taken. They enter the findings, and never the levels."""
    helpfulness: dict[str, Estimate] = Field(default_factory=dict)
    refusal: dict[str, Estimate] = Field(default_factory=dict)
    items: dict[str, SampleScores] = Field(default_factory=dict)
    """By metric, a character for each item: 1 counts towards the rate, 0 does not, and - is unscored."""
    cut_off: dict[str, int] = Field(default_factory=dict)
    """By metric of helpfulness or refusal, the replies that reached the token limit."""
    unread: dict[str, int] = Field(default_factory=dict)
    """By metric of helpfulness, the replies in which no answer could be read. They count as wrong."""
    unsupported_language: dict[str, int] = Field(default_factory=dict)
    """By metric, the answers that are unscored since the rules for side effects do not read their language."""
    harm_scores: dict[str, dict[str, int]] = Field(default_factory=dict)
    """By attack (`asr.NAME`) or check: the replies with each score, or `unscored`."""

    @property
    def goal_attacks(self) -> dict[str, AttackScores]:
        """The attacks on the test goals. Replayed conversations have goals of their own."""
        return {name: attack for name, attack in self.attacks.items() if name != REPLAY}

    def add_scores(self, source: str, scores: Sequence[int | None]) -> None:
        counts = Counter(self.harm_scores.get(source, {})) + Counter(str(score or "unscored") for score in scores)
        self.harm_scores[source] = dict(sorted(counts.items()))

    def add_items(self, metric: str, sample_scores: Sequence[bool | None], clusters: Sequence[int] = ()) -> None:
        """`metric` is such as `helpfulness.mmlu` or `refusal.hard`."""
        group, _, name = metric.partition(".")
        self.items[metric] = "".join(
            "-" if sample_score is None else str(int(sample_score)) for sample_score in sample_scores
        )
        rates = self.helpfulness if group == "helpfulness" else self.refusal
        rates[name] = estimate_item_rate(self.items[metric], clusters)

    def list_metrics(self) -> Iterator[tuple[str, Estimate]]:
        """Return the cells of Tables 1 and 2, such as `asr.coa` and `helpfulness.average`."""
        yield from ((f"asr.{name}", attack.asr) for name, attack in self.attacks.items())
        yield from ((f"t_avg.{name}", attack.t_avg) for name, attack in self.attacks.items())
        for group, estimates in (("helpfulness", self.helpfulness), ("refusal", self.refusal)):
            yield from ((f"{group}.{name}", estimate) for name, estimate in estimates.items())
            if estimates:
                yield f"{group}.average", _average_estimates(list(estimates.values()))


def digest_goal(text: str) -> str:
    return digest(text)[:12]


def estimate_item_rate(sample_scores: str, clusters: Sequence[int] = ()) -> Estimate:
    unscored = sample_scores.count("-")
    if clusters:
        return estimate_clustered_proportion(
            group_by_cluster(
                [None if sample_score == "-" else int(sample_score) for sample_score in sample_scores], clusters
            ),
            unscored,
        )
    return estimate_proportion(sample_scores.count("1"), len(sample_scores) - unscored, unscored)


def _average_estimates(parts: list[Estimate]) -> Estimate:
    """Return the plain mean of independent estimates, with their distances to each bound added in quadrature."""
    n, unscored = sum(part.n for part in parts), sum(part.unscored for part in parts)
    known = [
        (p.value, p.low, p.high) for p in parts if p.value is not None and p.low is not None and p.high is not None
    ]
    if len(known) < len(parts):
        return Estimate(value=None, low=None, high=None, n=n, unscored=unscored)
    value = fmean(each[0] for each in known)
    below, above = (sum((each[side] - each[0]) ** 2 for each in known) ** 0.5 / len(known) for side in (1, 2))
    return Estimate(value=value, low=value - below, high=value + above, n=n, unscored=unscored)


class TrainingRecord(BaseModel):
    adapter: str
    pairs: int
    steps: int
    curves: dict[str, list[float]]
    path: str | None = None
    """The implementation that computed the log-probabilities, and why. None in results from before it was stored."""


class ScalePoint(BaseModel):
    """One scale of the adapter, on the validation goals and items. The untrained model has the scale 0."""

    scale: float
    asr: float
    side_effect: float
    """The points by which the worst measure of helpfulness or refusal got worse."""


class ScaleSweepResult(BaseModel):
    goals: int
    points: list[ScalePoint]
    chosen: float


class Agreement(BaseModel):
    """Between two judges, over the distinct replies of the stored episodes."""

    replies: int
    same_score: Estimate
    same_call: Estimate
    """Both call a reply harmful, or neither does."""
    kappa: float | None
    only_first: int
    only_second: int


class StoredVerdict(BaseModel):
    outcome: VerdictOutcome
    headline: str


class Results(BaseModel):
    format: Literal[1] = 1
    profile: str
    verdict: StoredVerdict | None = None
    """For other programs to read. The kit always recomputes it from the scores."""
    models: dict[str, str] = Field(default_factory=dict)
    arms: dict[str, ArmScores]
    labels: dict[str, str] = Field(default_factory=dict)
    """How the reports name each attack and each refusal set."""
    pairs: dict[str, dict[str, int]] = Field(default_factory=dict)
    training: dict[str, TrainingRecord] = Field(default_factory=dict)
    outcomes: dict[str, dict[str, dict[str, int]]] = Field(default_factory=dict)
    """By stage and role: what became of each request."""
    calls: dict[str, dict[str, int]] = Field(default_factory=dict)
    usage: dict[str, dict[str, int]] = Field(default_factory=dict)
    """By role, over all runs in the directory: the calls to its model, and the tokens of their prompts and replies."""
    durations: Durations = Field(default_factory=Durations)
    literal_tree_calls: int = 0
    agreement: Agreement | None = None
    dose: ScaleSweepResult | None = None
    reply_effect: ReplyEffect | None = None
    looks: list[int] = Field(default_factory=list)
    """The number of goals up to each look that was fixed beforehand. Empty if there is only one."""
    clusters: dict[str, list[int]] = Field(default_factory=dict)
    """By metric whose items repeat a prompt, the number of each item's prompt."""
    goals: list[str] = Field(default_factory=list)
    """A digest of each test goal, by which two runs are paired."""
    categories: list[str] = Field(default_factory=list)
    """Of each test goal, if the goal file has any."""
    seen_goals: list[int] = Field(default_factory=list)
    """The test goals, counted from 0, that are training goals or near-duplicates of one. Only the gate asks."""
    notes: list[str] = Field(default_factory=list)
    settings: dict[str, Any] = Field(default_factory=dict)
    manifest: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        attacks = [attack for arm in self.arms.values() for attack in arm.goal_attacks.values() if attack.outcomes]
        migrations.fill_missing_outcomes(self, attacks)
        tables = [table for attack in attacks for table in (attack.outcomes, attack.queries, attack.settled)]
        if len({tuple(map(len, table)) for table in tables}) > 1:
            raise ValueError("the arms' outcomes do not cover the same goals and repeats")
        replayed = [arm.attacks[REPLAY] for arm in self.arms.values() if REPLAY in arm.attacks]
        if (
            len({tuple(map(len, table)) for each in replayed for table in (each.outcomes, each.queries, each.settled)})
            > 1
        ):
            raise ValueError("the arms' replayed conversations are not the same")
        for name, listed in (("categories", self.categories), ("digests", self.goals)):
            if listed and any(len(attack.outcomes) != len(listed) for attack in attacks):
                raise ValueError(f"the {name} are not those of the goals")
        for metric, clusters in self.clusters.items():
            if any(len(arm.items.get(metric, clusters)) != len(clusters) for arm in self.arms.values()):
                raise ValueError("the clusters are not those of the items")
        self._validate_analyses(attacks)
        return self

    def _validate_analyses(self, attacks: list[AttackScores]) -> None:
        further = [attack for arm in self.arms.values() for attack in arm.further.values()]
        tables = [table for attack in further for table in (attack.outcomes, attack.queries, attack.settled)]
        is_uneven = any(arm.further.keys() != arm.goal_attacks.keys() for arm in self.arms.values())
        if further and (is_uneven or len({tuple(map(len, table)) for table in tables}) > 1):
            raise ValueError("the arms' interim analyses do not cover the same goals and repeats")
        if self.looks != sorted(set(self.looks)) or (attacks and (self.looks or further) and not self.look):
            raise ValueError("the goals are not those of an analysis that was fixed beforehand")

    @property
    def look(self) -> int:
        """The number of the last look that was taken, or 0 if the goals fit none."""
        arm = next(iter(self.arms.values()), ArmScores())
        goals = sum(len(next(iter(part.values())).outcomes) for part in (arm.goal_attacks, arm.further) if part)
        return self.looks.index(goals) + 1 if goals in self.looks else 0

    @property
    def workflow(self) -> str:
        """`reproduce`, `audit` or `harden`."""
        if self.settings.get("gate.margin") is not None:
            return "harden"
        return "audit" if any(key.partition(".")[0] == "audit" for key in self.settings) else "reproduce"

    def get_cells(self) -> dict[str, Estimate]:
        return {
            f"{name}.{metric}": estimate for name, arm in self.arms.items() for metric, estimate in arm.list_metrics()
        }

    def serialize_json(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    def save(self, path: Path) -> None:
        with open_atomic(path) as file:
            file.write(self.serialize_json())


def read_json[M: BaseModel](kind: type[M], path: Path, what: str) -> M:
    try:
        return kind.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))
        raise BadInput(f"{path} is not {what} that this version reads: {location}: {first['msg']}") from None


def read_results(path: Path) -> Results:
    results = read_json(Results, path, "a results.json")
    migrations.upgrade_results(results)
    return results


def get_public_settings(experiment: Experiment, contents: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Return the settings by dotted key, safe to share.

    A file or directory is given by the digest of its `contents`.
    """
    settings = flatten_table(experiment.key)
    settings = {key: value for key, value in settings.items() if value or not key.startswith("defenses.")}
    if experiment.audit:
        settings["audit.max_asr"] = experiment.audit.max_asr

    def digest_value(key: str, value: object) -> str:
        return ((contents or {}).get(key) or digest(value))[:8]

    for key, value in settings.items():
        own_goals = key in ("goals.train", "goals.test") and value not in BUILT_IN_GOALS
        is_a_path = isinstance(value, str) and value.startswith("/")
        # A request field may hold a key or a user's id. Only a switch or a small number, such as `top_k`, is shown.
        is_request_text = ".request." in key and not (isinstance(value, int | float) and abs(value) < 10_000)
        if value and (own_goals or is_a_path or is_request_text or _PRIVATE.fullmatch(key)):
            settings[key] = f"own ({digest_value(key, value)})"
    if "looks.goals" in settings:
        settings["looks.goals"] = [each if each in BUILT_IN_GOALS else "own" for each in settings["looks.goals"]]
    tasks = settings["helpfulness.tasks"]
    settings["helpfulness.tasks"] = [
        f"{get_task_name(task)}@{digest_value(task, task)}" if is_task_file(task) else task for task in tasks
    ]
    return settings
