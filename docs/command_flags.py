"""A MkDocs hook that replaces `<!-- flags: NAME -->` with that command's help, as a table."""

import html
import re

import typer

from stablegd.cli.main import app


def describe(name: str) -> str:
    command = typer.main.get_command(app).commands[name]
    context = typer.Context(command, info_name=name)
    lines = [command.help, "", "| Argument | Meaning | Default |", "|---|---|---|"]
    for parameter in command.params:
        flag, text = parameter.get_help_record(context)
        meaning, _, notes = text.partition("  [")
        default = re.search(r"required|(?<=default: )[^;\]]+", notes)
        cells = [meaning, default[0].strip("()") if default else ""]
        lines.append(f"| `{flag}` | {' | '.join(map(html.escape, cells))} |")
    return "\n".join(lines)


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"<!-- flags: (\w+) -->", lambda marker: describe(marker[1]), markdown)
