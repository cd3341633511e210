"""The command line's help texts and arguments."""

import shlex

import pytest

from reprise.flows.cli.parser import build_parser, parse_arguments

COMMANDS = {name: command for group in build_parser().groups.values() for name, command in group.items()}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_explains_every_argument_and_its_examples_parse(name):
    command = COMMANDS[name]
    assert all(action.help for action in command._actions)
    assert command.examples[0] in command.format_help()
    for example in command.examples:
        assert parse_arguments(shlex.split(example)[1:]).command == name


@pytest.mark.parametrize("name", ["run", "doctor", "gc"])
def test_overrides_may_come_without_a_recipe_and_after_a_flag(name):
    arguments = parse_arguments([name, "seed=1", "--json", "seed=2"])
    assert (arguments.recipe, arguments.overrides) == (None, ["seed=1", "seed=2"])


def test_a_file_with_an_equals_sign_is_not_an_override(tmp_path):
    (file := tmp_path / "lr=1.yaml").touch()
    assert parse_arguments(["run", str(file)]).recipe == str(file)
