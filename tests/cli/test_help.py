"""`--help`, and the commands that the docs show."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from turnahead.cli.commands import app
from turnahead.cli.help import COMMAND_GROUPS, EXAMPLES

CHECKOUT = Path(__file__).parents[2]
COMMANDS = get_command(app).commands


def parse_arguments(name, text):
    """Raise if an option is unknown, or a required one is missing."""
    return COMMANDS[name].make_context(name, shlex.split(text.replace("\\\n", " "), comments=True)).params


def list_documented_commands():
    for path in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))):
        for block in re.findall(r"^```sh\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL):
            yield from re.findall(r"^turnahead (\w+) (.*)", block.replace("\\\n", " "), re.MULTILINE)


def test_every_command_is_in_a_group_with_its_whole_summary():
    assert sorted(name for names in COMMAND_GROUPS.values() for name in names) == sorted(COMMANDS)
    output = CliRunner().invoke(app, ["--help"]).output
    assert all(command.help.partition("\n")[0] in output for command in COMMANDS.values())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_has_its_own_help_and_default_and_the_example_parses(name):
    parameters = COMMANDS[name].params
    assert len({parameter.help for parameter in parameters if parameter.help}) == len(parameters)
    assert [each.name for each in parameters if not (each.required or each.default or "Default" in each.help)] == []
    output = CliRunner().invoke(app, [name, "--help"]).output
    assert all(option in output for each in parameters for option in each.opts if option.startswith("--"))
    assert EXAMPLES[name] in output
    assert parse_arguments(name, EXAMPLES[name])


@pytest.mark.parametrize(("name", "arguments"), list(list_documented_commands()))
def test_documented_command_parses(name, arguments):
    assert parse_arguments(name, arguments)
