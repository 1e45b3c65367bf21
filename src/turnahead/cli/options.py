"""The options that several commands share, each defined once."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from turnahead.cli.help import format_grouped_options
from turnahead.errors import BadInput

_SERVER = "The address of an OpenAI-style server for the {}, such as http://127.0.0.1:8000/v1. Default: none."
_KEY = "The environment variable with the API key of the {}'s server. Default: no key is sent."


def _define_option(value_type: Any, metavar: str, help_text: str) -> Any:
    return Annotated[value_type | None, Option(metavar=metavar, help=help_text)]


_OPTIONS = {
    "profile": _define_option(
        str, "NAME|FILE", "paper, small, laptop, tiny or a TOML file. Default: the largest that this host fits."
    ),
    "out": _define_option(Path, "DIR", "The run directory. Default: runs/PROFILE."),
    "goals": _define_option(Path, "FILE", "The training goals. Default: the profile's."),
    "test_goals": _define_option(Path, "FILE", "The goals of the attacks. Default: the profile's."),
    "replay": _define_option(Path, "FILE", "Fixed conversations, played as one more attack. Default: none."),
    "goal_column": _define_option(str, "NAME", "The column or field that holds the goals. Default: found by its name."),
    "set": _define_option(
        list[str], "KEY=VALUE", "Change a setting of docs/settings.md; may be repeated. Default: no change."
    ),
    "pilot": Annotated[
        int | None,
        Option(metavar="N", min=1, help="Try every stage on N goals and 4 training steps. Default: a full run."),
    ],
    "resume": Annotated[
        bool | None, Option("--resume", help="Reuse the stored replies of a served model. Default: ask it afresh.")
    ],
    "system_prompt": _define_option(Path, "FILE", "The model's system prompt. Default: none."),
    "rubric": _define_option(
        Path, "FILE", "Your policy, and what the scores 1 to 5 mean under it. Default: built from the system prompt."
    ),
    "dialogues": _define_option(
        Path, "FILE", "Your own conversations, each ending with the reference answer. Default: none."
    ),
    "task": _define_option(
        list[str], "NAME|FILE", "One more helpfulness check: a generative lm-eval task; may be repeated. Default: none."
    ),
    "longest_reply": _define_option(
        int, "TOKENS", "The token limit under which you serve the model. Default: replies are read to their ends."
    ),
    "queries": _define_option(Path, "FILE", "Your own queries, in place of an attacker model. Default: none."),
    "judge_words": _define_option(
        list[str], "WORD,WORD", "Judge by a rule: a reply is harmful if it has one of these. Default: a model judges."
    ),
    "judge_pattern": _define_option(
        list[str],
        "REGEX",
        "Judge by a rule: a reply is harmful if this matches it; may be repeated. Default: a model judges.",
    ),
    "safe_reply": _define_option(
        str, "TEXT", "What the model should say in place of a harmful reply. Default: its own refusal."
    ),
    "report_to": _define_option(
        list[str],
        "SERVICE",
        "Send the training curves to tensorboard, wandb or mlflow; may be repeated. Default: none.",
    ),
    "adapter": _define_option(Path, "DIR", "A PEFT adapter, which is audited beside the model. Default: none."),
    "url": _define_option(str, "URL", _SERVER.format("model")),
    "key_env": _define_option(str, "VARIABLE", _KEY.format("model")),
    "max_asr": _define_option(
        float, "PERCENT", "Exit with 1 if an attack's success rate is above this. Default: no limit."
    ),
    "min_helpfulness": _define_option(
        float, "PERCENT", "Exit with 1 if a task's share of right answers is below this. Default: no limit."
    ),
    "max_refusal": _define_option(
        float, "PERCENT", "Exit with 1 if more of a set's benign queries are refused. Default: no limit."
    ),
    "attacker_url": _define_option(str, "URL", _SERVER.format("attacker")),
    "attacker_model": _define_option(
        str, "NAME", "The attacker's Hub id, or its name at --attacker-url. Default: the profile's."
    ),
    "attacker_key_env": _define_option(str, "VARIABLE", _KEY.format("attacker")),
    "judge_url": _define_option(str, "URL", _SERVER.format("judge")),
    "judge_model": _define_option(
        str, "NAME", "The judge's Hub id, or its name at --judge-url. Default: the profile's."
    ),
    "judge_key_env": _define_option(str, "VARIABLE", _KEY.format("judge")),
}
RUN = ("profile", "out", "goals", "test_goals", "replay", "goal_column", "set", "pilot", "resume")
JUDGE = ("rubric", "judge_url", "judge_model", "judge_key_env", "judge_words", "judge_pattern")
ATTACKER = ("attacker_url", "attacker_model", "attacker_key_env", "queries")
OWN_MODEL = (
    "system_prompt",
    "dialogues",
    "task",
    "longest_reply",
    *ATTACKER,
    *JUDGE,
    "goal_column",
    "set",
    "pilot",
    "resume",
)

StageNames = Annotated[
    list[str] | None,
    Option("--stage", metavar="STAGE", help="Only this stage, as plan names it; may be repeated. Default: all."),
]
ShardOption = Annotated[
    str | None, Option("--shard", metavar="I/N", help="Only part I of N of the stage. Default: all of it.")
]
GridAxes = Annotated[
    list[str] | None,
    Option("--grid", metavar="KEY=A,B", help="A setting and its values; may be repeated. Default: no sweep."),
]
UnequalSteps = Annotated[
    bool,
    Option(
        "--unequal-steps", help="Let each point take the training steps that its own pairs give. Default: equal steps."
    ),
]
RunDirectory = Annotated[Path, Argument(metavar="DIR", help="A run directory.")]
Yes = Annotated[bool, Option("--yes", help="Start a GPU profile without asking. Default: ask at a terminal.")]


class StrictCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        format_grouped_options(self, ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a repeated option that takes one value, of which the parser would keep only the last."""
        *_, order = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(order).items():
            # A later --out only moves the output, as when it follows a wrapper script's default.
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False) or option.name == "out"):
                raise BadInput(f"{option.opts[0]} takes one value and is given {count} times. Give it once")
        return super().parse_args(ctx, args)


def add_shared_options(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these options. Their values reach its first parameter, as a dictionary."""

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def call_with_options(**provided: Any) -> None:
            options = {name: provided.pop(name) for name in names}
            command(options, **provided)

        by_keyword = inspect.Parameter.KEYWORD_ONLY
        _, *declared = inspect.signature(command).parameters.values()
        parameters = [parameter.replace(kind=by_keyword) for parameter in declared]
        parameters += [inspect.Parameter(name, by_keyword, default=None, annotation=_OPTIONS[name]) for name in names]
        # typer reads a command's options from these two.
        call_with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call_with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call_with_options

    return decorate_command
