"""Runs the `ptekit` command in this process."""

import json

from click.testing import CliRunner

from ptekit.frontend.cli import commands


def invoke(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


def result_of(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def assert_refused(cause, *arguments):
    result = invoke(*arguments)
    assert result.exit_code == 2 and cause in result.stderr, result.output
