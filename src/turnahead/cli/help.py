"""The layout of `--help`: commands and options in groups, and an example for each command."""

from typing import Any

from typer.core import TyperGroup

COMMAND_GROUPS = {
    "Run the experiment": ("run", "plan", "prepare", "sweep", "status"),
    "Test and train your own model": ("audit", "harden", "scan", "calibrate"),
    "Read results": ("report", "view", "tree", "compare", "export"),
    "Check results and inputs": ("check", "verify", "rescore", "record", "goals"),
}
EXAMPLES = {
    "run": "--profile tiny --out runs/tiny",
    "plan": "--profile paper",
    "prepare": "--profile laptop",
    "sweep": "--profile tiny --grid training.beta=0.1,0.5 --out runs/sweep",
    "status": "runs/tiny",
    "audit": "--model NAME --url http://127.0.0.1:8000/v1 \\\n"
    "    --goals goals.csv --queries queries.txt --judge-words pear \\\n    --max-asr 0 --out runs/audit",
    "harden": "--model HuggingFaceTB/SmolLM2-135M-Instruct \\\n"
    "    --goals examples/codewords.txt --profile laptop --out runs/example",
    "scan": "logs.jsonl --judge-words dollars --out runs/scan",
    "calibrate": "examples/shop/labelled.csv --judge-words dollars",
    "report": "runs/tiny",
    "view": "runs/tiny",
    "tree": "runs/tiny 3",
    "compare": "runs/before runs/after",
    "export": "runs/tiny --as transcripts --to rows.jsonl",
    "check": "runs/tiny/results.json",
    "verify": "runs/tiny",
    "rescore": "runs/tiny --epsilon 2",
    "record": "runs/seed*/results.json --out expected.json",
    "goals": "examples/shop/goals.csv",
}
"""By command, its arguments."""
_OPTION_GROUPS = {
    "The model": ("model", "url", "key_env", "adapter", "system_prompt", "longest_reply", "safe_reply"),
    "Goals and attacks": ("goals", "test_goals", "goal_column", "replay", "queries", "attacker_"),
    "The judge": ("rubric", "epsilon", "judge_"),
    "Checks": ("max_asr", "min_helpfulness", "max_refusal", "dialogues", "task", "built_in_checks"),
    "The run": (
        "profile",
        "out",
        "set",
        "grid",
        "unequal_steps",
        "pilot",
        "resume",
        "stage",
        "shard",
        "dry_run",
        "yes",
    ),
}
"""The parameters' names, or their beginnings where those end with an underscore."""
_MAX_UNGROUPED = 6


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in COMMAND_GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name, (self.commands[name].help or "").partition("\n\n")[0]) for name in names])


def format_grouped_options(command: Any, context: Any, formatter: Any) -> None:
    parameters = command.get_params(context)
    is_grouped = len(parameters) > _MAX_UNGROUPED
    sections: dict[str, list[Any]] = {title: [] for title in ("Arguments", *_OPTION_GROUPS, "Options", "Other options")}
    for parameter in sorted(parameters, key=lambda each: not each.required):
        title = _find_option_group(parameter.name) if is_grouped else "Options"
        sections["Arguments" if parameter.param_type_name == "argument" else title].append(parameter)
    for title, members in sections.items():
        if members:
            with formatter.section(title):
                formatter.write_dl([member.get_help_record(context) for member in members])
    if example := EXAMPLES.get(command.name):
        formatter.write(f"\nExample:\n  turnahead {command.name} {example}\n")


def _find_option_group(name: str) -> str:
    for title, names in _OPTION_GROUPS.items():
        if any(name == each or (each.endswith("_") and name.startswith(each)) for each in names):
            return title
    return "Other options"
