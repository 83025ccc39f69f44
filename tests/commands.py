"""Run the commands on small files, for the tests of fit and predict."""

import csv

import pytest

from stablegd.cli.main import main

QUICK = ["--width", "16", "--steps", "40", "--neighbours", "4", "--activation", "tanh"]


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def refusal(capsys, *arguments):
    """Return the one line with which a command fails."""
    capsys.readouterr()
    assert command(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def write_csv(path, columns, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return {name: list(cells) for name, *cells in zip(*csv.reader(file), strict=True)}


def numbers(cells):
    return [float(cell) for cell in cells]
