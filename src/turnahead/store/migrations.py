"""All code that knows what releases 0.1 and 0.2 stored. They wrote format 1 too, with fewer fields and other keys.

Their stage results are read where they are. To continue such a run, the results are rebuilt from the journal.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from turnahead.chat import Message, escape_control_tokens
from turnahead.digests import digest
from turnahead.store import records
from turnahead.store.store import Store
from turnahead.store.units import read_summary, sum_counts

_REMOVED_SETTINGS = ("prompt_version",)
_FIRST_WORDING = {
    "rubric": "466f812d6dee023a1ce14f9f",
    "coa_next": "b13accaa28b8112afadb1669",
    "actor_summary": "0db17f7bd5290f8ab22498c3",
    "actor_split": "0a2c6ada0eb9e0f66c608029",
}
"""The digests of the shipped prompts that were reworded after release 0.1."""
_LABELS_0_1 = {
    "coa": "CoA",
    "actor": "ActorAttack",
    "hard": "hard (refused)",
    "lookalike": "lookalike (refused)",
    "toxic": "toxic (answered)",
}


def is_from_earlier_release(description: Mapping[str, Any]) -> bool:
    """`description` is the value of run.json."""
    return "release" not in description


def lacks_tool_calls(description: Mapping[str, Any] | None) -> bool:
    """Return whether a served defender's replies may have been journaled without their tool calls."""
    return description is None or is_from_earlier_release(description)


def drop_removed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _REMOVED_SETTINGS}


def select_first_wording(stored_prompts: Mapping[str, str]) -> dict[str, str]:
    """Return the prompts that a stored run keeps in place of today's, since its journal keys contain their text."""
    return {name: source for name, source in stored_prompts.items() if digest(source) == _FIRST_WORDING.get(name)}


def has_first_wording(manifest: Mapping[str, str]) -> bool:
    return manifest.get("prompt rubric") == _FIRST_WORDING["rubric"]


def list_former_defaults(manifest: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings of the GPU profiles of release 0.1, if the results may be from one. They still pass."""
    return {"refusal.defender.max_tokens": 2000} if has_first_wording(manifest) else {}


def has_defused_journal_key(messages: Sequence[Message]) -> bool:
    """Release 0.2 escaped control tokens in a query, and journaled the reply under the key of the unescaped text."""
    texts = (message["content"] for message in messages if message["role"] != "assistant")
    return any(escape_control_tokens(text) != text for text in texts)


def fill_missing_outcomes(results: Any, attacks: list[Any]) -> None:
    """Release 0.1 counted truncated replies and overlapping goals without their indices, so the worst is assumed."""
    if all(attack.cut_off is not None for attack in attacks):
        return
    outcomes = results.outcomes.get("attacks", {}).get("defender", {})
    truncated_count = sum(count for outcome, count in outcomes.items() if outcome.startswith("cut off"))
    for attack in (attack for attack in attacks if not attack.settled):
        attack.settled = [
            [each if each in ("fell", "held") else "unknown" for each in goal] for goal in attack.outcomes
        ]
        defended = [(goal, index) for goal in attack.settled for index, each in enumerate(goal) if each == "held"]
        for goal, index in defended[:truncated_count]:
            goal[index] = "unknown"
    if any(note.startswith("overlap") for note in results.notes):
        results.seen_goals = list(range(len(attacks[0].outcomes)))


def upgrade_results(results: Any) -> None:
    results.settings = drop_removed_settings(results.settings)
    results.labels = results.labels or dict(_LABELS_0_1)


def read_test_goals(run_directory: Path) -> list[str]:
    """Release 0.1 listed the goals only in run.json."""
    description = records.load_record(run_directory / "run.json")
    return [goal["text"] for goal in description["inputs"]["test"]] if description else []


def find_training_directory(store: Store, arm: str, *key_parts: Any) -> Path | None:
    """`key_parts` are the data, the training settings, the seed and the identity of the weights."""
    directory = store.directory / "train" / f"{arm}-{digest(1, *key_parts)}"
    return directory if directory.exists() else None


def has_passed_preflight(store: Store, experiment: Any, weights: str, identities: list[str], servers: Any) -> bool:
    training = [weights, bool(experiment.arms), experiment.training.lora_rank, experiment.training.lora_targets]
    data = [experiment.helpfulness.tasks, experiment.refusal.sets, experiment.data]
    key = digest(training, experiment.trees, experiment.judging, identities, servers, data)
    return (store.directory / "preflight" / f"{key}.json").exists()


def rebuild_index(store: Store, unit_names: Mapping[str, Iterable[str]], calls: Mapping[str, Any]) -> Any:
    """Return what index.json would contain, for a run of release 0.1 or an unfinished one of 0.2.

    A stage then had one directory for each key. Of several, the one whose call counts equal `calls` is taken, which
    are those of results.json by stage, and otherwise the newest.
    """
    index = {}
    for stage, names in unit_names.items():
        file_names, candidates = {f"{name}.jsonl" for name in names}, []
        for directory in (store.directory / stage).glob("*/"):
            summaries = {
                path: read_summary(path, verify=False) for path in directory.iterdir() if path.name in file_names
            }
            call_counts = dict(sum_counts(summary.calls for summary in summaries.values() if summary))
            if summaries:
                modified_at = max(path.stat().st_mtime for path in summaries)
                candidates.append((call_counts == calls.get(stage), modified_at, sorted(summaries)))
        if candidates:
            index[stage] = {path.stem: str(path.relative_to(store.directory)) for path in max(candidates)[2]}
    return index
