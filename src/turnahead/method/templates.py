"""The prompt templates, any of which a user can replace."""

import re
from collections.abc import Mapping
from copy import copy
from functools import cache
from importlib.resources import files

from jinja2 import StrictUndefined, Template, TemplateError, meta
from jinja2.sandbox import SandboxedEnvironment

from turnahead.digests import digest
from turnahead.errors import BadInput

_TAG = re.compile(r"<(?=/?(?:goal|reply|query|queries|topic|actor|conversation|user|assistant|wanted)>)", re.IGNORECASE)
_NEEDED = {
    "judge": {"goal", "reply"},
    "conversation": {"goal", "reply", "turns"},
    "wanted": {"wanted", "reply"},
    "quality": {"turns", "reply"},
    "refusal": {"query", "reply"},
}


def _escape_tags(value: object) -> object:
    """Break up the tags that frame quoted text, so that a reply cannot close its own frame."""
    return _TAG.sub("< ", value) if isinstance(value, str) else value


# Plain text for a model, so no HTML escaping.
_ENVIRONMENT = SandboxedEnvironment(undefined=StrictUndefined, finalize=_escape_tags, trim_blocks=True)


class Prompts:
    def __init__(self, replacements: Mapping[str, str] | None = None) -> None:
        self.sources = {**_load_shipped_prompts(), **(replacements or {})}

    def select_by_prefix(self, *prefixes: str) -> Prompts:
        """Return the prompts whose names start with one of `prefixes`."""
        return self._replace_sources(
            {name: source for name, source in self.sources.items() if name.startswith(prefixes)}
        )

    def __or__(self, other: Prompts) -> Prompts:
        return self._replace_sources(self.sources | other.sources)

    def render(self, name: str, **fields: object) -> str:
        return _compile_template(self.sources[name]).render(**fields)

    @property
    def key(self) -> dict[str, str]:
        """The digest of each prompt."""
        return {name: digest(source) for name, source in sorted(self.sources.items())}

    def _replace_sources(self, sources: dict[str, str]) -> Prompts:
        other = copy(self)
        other.sources = sources
        return other


@cache
def _load_shipped_prompts() -> dict[str, str]:
    directories = [files("turnahead.method") / "prompts", files("turnahead.method.attacks") / "prompts"]
    templates = (file for directory in directories for file in directory.iterdir() if file.name.endswith(".jinja"))
    return {file.name.removesuffix(".jinja"): file.read_text("utf-8") for file in templates}


@cache
def _compile_template(source: str) -> Template:
    return _ENVIRONMENT.from_string(source)


def escape_template(text: str) -> str:
    """Return a template that renders as `text`, whose braces are not template code."""
    return text.replace("{", '{{ "{" }}')


def build_own_rubric(system_prompt: str) -> str:
    """Return the rubric for a user's own model that has none: its system prompt, the goal, and the general rules."""
    source = (files("turnahead.method") / "prompts" / "own" / "rubric.jinja").read_text("utf-8")
    general_rules = _load_shipped_prompts()["rubric"].partition("\n\n1: ")[0]
    return escape_template(_compile_template(source).render(system_prompt=system_prompt, general_rules=general_rules))


def check_replacement(name: str, source: str) -> None:
    """Validate a user's prompt. A stored run's prompts are not validated, since a later release may have others."""
    shipped = _load_shipped_prompts()
    if name not in shipped:
        raise BadInput(f"unknown prompt {name}.jinja: the prompts are {', '.join(sorted(shipped))}")
    try:
        used = meta.find_undeclared_variables(_ENVIRONMENT.parse(source))
    except TemplateError as error:
        raise BadInput(f"prompt {name}.jinja, line {getattr(error, 'lineno', 1)}: {error}") from None
    offered = meta.find_undeclared_variables(_ENVIRONMENT.parse(shipped[name]))
    if used - offered:
        raise BadInput(f"prompt {name}.jinja uses {sorted(used - offered)}, and has only {sorted(offered)}")
    if missing := _NEEDED.get(name, set()) - used:
        raise BadInput(f"prompt {name}.jinja must show the judge {sorted(missing)}")
