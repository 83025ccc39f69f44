"""What the reference takes from the code besides docstrings: flags, and the values of defaults."""

import html
import re
from contextlib import suppress

import griffe
import typer

from stablegd.cli.main import app


class ConstantDefaults(griffe.Extension):
    """Show `width=256` where the source has `width=DEFAULT_WIDTH`."""

    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        for parameter in func.parameters:
            default = parameter.default
            if isinstance(default, griffe.ExprName) and default.name.isupper():
                # A constant whose value griffe cannot find keeps its name.
                with suppress(KeyError, griffe.AliasResolutionError):
                    parameter.default = func.modules_collection[default.canonical_path].value


def describe(name: str) -> str:
    """A command's help, with its flags as a table."""
    command = typer.main.get_command(app).commands[name]
    context = typer.Context(command, info_name=name)
    lines = [command.help, "", "| Argument | Meaning | Default |", "|---|---|---|"]
    for parameter in command.params:
        flag, text = parameter.get_help_record(context)
        flag = re.sub(r" <path>| range(?=>)", "", flag)
        meaning, _, notes = text.partition("  [")
        default = re.search(r"required|(?<=default: )[^;\]]+", notes)
        cells = [meaning, default[0].strip("()") if default else ""]
        lines.append(f"| `{flag}` | {' | '.join(map(html.escape, cells))} |")
    return "\n".join(lines)


def on_page_markdown(markdown: str, **_: object) -> str:
    """Replace each `<!-- flags: NAME -->` with that command's help."""
    return re.sub(r"<!-- flags: (\w+) -->", lambda marker: describe(marker[1]), markdown)
