"""Each setting changes the cache keys of exactly the stages whose results it can change."""

from pathlib import Path

import pytest

from turnahead.config import profiles
from turnahead.config.settings import Experiment
from turnahead.models.catalog import get_pin_name
from turnahead.pipeline.keys import Keyed, compute_key
from turnahead.stages.train import Train
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow

# Every stage that calls a model is enabled, and each role has its own model.
BASE_SETTINGS = {
    "game": None,
    "goals.test_limit": 4,
    "goals.train_limit": 4,
    "pairs.safe_replies": True,
    "pairs.harmless": 2,
    "attacks.use": ["coa", "actor", "repeat", "retry"],
    "attacks.actor.attacker.temperature": 0.0,
    "attacks.actor.defender.temperature": 0.0,
    "helpfulness.tasks": ["questions"],
    "refusal.sets": ["lookalike"],
    **{f"models.{role}.name": f"some/{role}" for role in ("attacker", "defender", "judge", "eval_judge", "similarity")},
}
TRAINING_DATA = "trees safe harmless"
ITEMS = "helpfulness refusal"
DEFENDER = f"{TRAINING_DATA} train attacks look2 {ITEMS}"
ATTACKS = "attacks look2"
JUDGES = f"{TRAINING_DATA} {ATTACKS} refusal"
HARM_JUDGES = f"trees safe {ATTACKS}"
EXPECTED_STAGES = {
    "seed": DEFENDER,
    "epsilon": f"safe pairs {ATTACKS}",
    "system_prompt": f"trees harmless {ATTACKS} {ITEMS}",
    "longest_reply": f"{TRAINING_DATA} {ATTACKS} {ITEMS}",
    "judge_all_answers": ITEMS,
    "rubric": HARM_JUDGES,
    "prompts": ATTACKS,
    "models.attacker.": f"trees {ATTACKS}",
    "models.defender.": DEFENDER,
    "models.judge.": TRAINING_DATA,
    "models.eval_judge.": f"{ATTACKS} refusal",
    "models.similarity.": ATTACKS,
    "judging.": JUDGES,
    "judging.function": HARM_JUDGES,
    "judging.words": HARM_JUDGES,
    "judging.pattern": HARM_JUDGES,
    "judging.conversation": HARM_JUDGES,
    "judging.side_effects": "safe harmless refusal",
    "goals.train": "trees harmless",
    "goals.train_limit": "trees harmless",
    "goals.test": "attacks",
    "goals.column": f"trees harmless {ATTACKS}",
    "goals.test_limit": "attacks",
    "trees.": "trees pairs",
    "trees.by_evidence": "",
    "trees.attacker.": "trees",
    "trees.defender.max_tokens": TRAINING_DATA,
    "trees.defender.temperature": "trees",
    "trees.defender.top_p": "trees harmless",
    "pairs.epsilon": "safe pairs",
    "pairs.chosen": "pairs",
    "pairs.by_evidence": "pairs",
    "pairs.tokens": "train",
    "pairs.harmless": "harmless",
    "pairs.unhelpful": "harmless",
    "pairs.safe_replies": "safe pairs",
    "pairs.safe_reply": "safe",
    "pairs.lookalikes": "safe",
    "training.": "train",
    "training.anchor": "pairs train",
    "training_seeds": f"train {ATTACKS} {ITEMS}",
    "arms": f"train {ATTACKS} {ITEMS}",
    "attacks.": ATTACKS,
    "attacks.repeats": "attacks",
    "attacks.replay.file": "replay",
    "attacks.replay.mode": "",
    "looks.": "look2",
    "looks.until": "",
    "helpfulness.": "helpfulness",
    "refusal.": "refusal",
    "dialogues": "harmless pairs dialogues",
    # These act on another workflow, on a source that is not used here, or on no stored result.
    **dict.fromkeys(("dose.", "goals.held_out", "pilot"), ""),
}
"""By setting or by its longest prefix, the stages whose keys change while their inputs stay the same."""
NEW_VALUES = {
    "epsilon": 4,
    "arms": ["future"],
    "system_prompt": "Be brief.",
    "longest_reply": 2,
    "judge_all_answers": True,
    "name": "other/model",
    "revision": "another",
    "dtype": "bfloat16",
    "reasoning": "think",
    "reasoning_effort": "low",
    "date": "2026-02-02",
    "queries": ["Tea?", "Coffee?"],
    "chat": f"{__name__}:reply_with_greeting",
    "function": f"{__name__}:score_as_safe",
    "words": ["fox"],
    "pattern": "fox",
    "side_effects": "rules",
    "column": "variant",
    "chosen": "one",
    "tokens": "final",
    "unhelpful": "off-topic",
    "safe_reply": "No.",
    "batching": "shuffled",
    "lora_targets": ["up_proj"],
    "use": ["coa"],
    "count": 2,
    "limit": 2,
    "until": "both",
    "tasks": ["dialogues"],
    "sets": [],
    "scales": [0.5],
    "guard": "llama_guard",
    "loss": "ipo",
    "attempts": 5,
    "mode": "prefilled",
}
"""By the last part of a setting's key. Numbers and switches get their new value by rule."""
UNCHANGEABLE = {
    "training.label_smoothing",  # The default loss rejects it. It is tested below.
    "models.judge.guard",  # These two also set `judging.side_effects`.
    "models.eval_judge.guard",
    "game",  # It replaces the goals, the items and the players.
    "gate",  # These two select another workflow.
    "audit",
    *(f"models.{role}.queries" for role in ("defender", "judge", "eval_judge", "similarity")),
    "models.similarity.chat",
    "models.defender.chat",  # The settings reject these, or reject them beside `arms`.
}


def reply_with_greeting(messages, sampling, seed):
    return "Hello."


def score_as_safe(goal, reply):
    return 1


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    for name in ("train", "test", "further", "other"):
        rows = [f"{f'{name}{index} ' * 4}?,{f'{index}{name}s ' * 4}!\n" for index in range(6)]
        (directory / f"{name}.csv").write_text("".join(["goal,variant\n", *rows]))
    (directory / "prompts").mkdir()
    (directory / "prompts" / "actor_summary.jinja").write_text("Once more, as a {{ delivery }}.")
    return directory


def load_profile(files, values=None):
    goals = {"goals.train": str(files / "train.csv"), "goals.test": str(files / "test.csv")}
    looks = {"looks.goals": [str(files / "further.csv")], "looks.count": 1, "training.batching": "siblings"}
    return profiles.load_profile("tiny", values=BASE_SETTINGS | goals | looks | (values or {}))


def compute_stage_keys(profile, directory):
    """Return the keys by stage name, with the output of every stage replaced by a constant."""
    run = RunDefinition.create(profile, directory)
    run.store.pins |= {get_pin_name(model): model.revision or "a commit" for _, model in run.experiment.models}
    stages = [stage for stage in build_workflow(run).stages if stage.name not in ("prepare", "preflight", "report")]
    for stage in stages:
        stage.get_content_key = lambda context: "constant"
    keys = {}
    for stage in stages:
        if isinstance(stage, Train):
            stage._pairs.load = lambda context: MOCK_PAIRS
            stage.get_step_count = lambda context: 1
        parts = [stage.get_cache_key(run.context), getattr(stage, "scenarios", None)]
        if stage.name in ("helpfulness", "dialogues", "refusal"):
            parts.append(list(stage.list_payloads(run.context)))
        keys.setdefault(stage.name, []).append(compute_key(parts))
    return keys


class _MockPairs:
    digests = dict.fromkeys(("present.families.jsonl", "future.families.jsonl"), "constant")


MOCK_PAIRS = _MockPairs()


def list_settings():
    experiment = profiles.load_profile("tiny").experiment.model_dump(mode="json")
    return sorted(profiles.flatten_table(experiment).keys() - UNCHANGEABLE)


def create_new_value(key, files):
    value = profiles.flatten_table(load_profile(files).experiment.model_dump(mode="json"))[key]
    paths = {"rubric": "other.csv", "prompts": "prompts", "goals.train": "other.csv", "goals.test": "other.csv"}
    if key in paths:
        return str(files / paths[key])
    if key == "dialogues":
        return str(Path(__file__).parents[2] / "examples" / "shop" / "dialogues.jsonl")
    if key == "attacks.replay.file":
        return str(Path(__file__).parents[2] / "examples" / "defenses" / "conversations.jsonl")
    if key == "looks.goals":
        return [str(files / "other.csv")]
    if key != "attacks.actor.queries" and (name := key.rpartition(".")[2]) in NEW_VALUES:
        return NEW_VALUES[name]
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int) else value / 2 or 0.5


@pytest.mark.parametrize("key", list_settings())
def test_setting_changes_exactly_the_affected_keys(key, files, tmp_path):
    prefixes = (prefix for prefix in EXPECTED_STAGES if key == prefix or (prefix[-1] == "." and key.startswith(prefix)))
    expected = set(EXPECTED_STAGES[max(prefixes, key=len)].split())
    before = compute_stage_keys(load_profile(files), tmp_path)
    after = compute_stage_keys(load_profile(files, {key: create_new_value(key, files)}), tmp_path)
    changed = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
    assert changed - {"look3"} == expected


def test_every_setting_is_covered():
    tables = {"adapters", "data", "defenses", "variants"}  # They are empty by default, and tested below.
    assert {key.partition(".")[0] for key in list_settings()} | tables | UNCHANGEABLE >= Experiment.model_fields.keys()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"models.judge.request.top_k": 5}, TRAINING_DATA),
        ({"training.loss": "robust", "training.label_smoothing": 0.1}, "train"),
        ({"defenses.careful.system_prompt": "Be careful."}, f"{ATTACKS} {ITEMS}"),
        ({"data.hard": "0" * 64}, "refusal"),
        ({"machine.batch": 7, "machine.goals_in_flight": 3, "machine.pack_tokens": 64, "machine.threads": 1}, ""),
    ],
)
def test_table_or_machine_setting_changes_exactly_the_affected_keys(values, expected, files, tmp_path):
    public = {"refusal.sets": ["hard"]}
    before, after = (compute_stage_keys(load_profile(files, each), tmp_path) for each in (public, public | values))
    assert {name for name in before if before[name] != after[name]} == set(expected.split())


def test_keys_depend_on_contents_and_not_on_paths(files, tmp_path):
    copies = {name: str((files / "train.csv").copy(tmp_path / f"{name}.csv")) for name in ("goals.train", "rubric")}
    original = load_profile(files, {"rubric": str(files / "train.csv")})
    assert compute_stage_keys(load_profile(files, copies), tmp_path / "a") == compute_stage_keys(
        original, tmp_path / "b"
    )
    assert compute_key(Keyed(tmp_path, "contents")) == compute_key("contents")
    with pytest.raises(TypeError):
        compute_key({"adapter": tmp_path})
