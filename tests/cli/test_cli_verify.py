import json
import pkgutil
import re
from dataclasses import replace
from pathlib import Path

import pytest

import stablegd.theory
from stablegd.cli.main import main
from stablegd.theory import verify as suite
from stablegd.theory.checking import Case, Counterexample, Family, Statement

NAMES = [statement.name for family in suite.FAMILIES for statement in family.statements]


def verify(capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["verify", "--jobs", "1", *flags])
    return stop.value.code, *capsys.readouterr()


def test_the_quick_version_finds_no_violation(capsys):
    status, out, _ = verify(capsys, "--cases", "4", "--seed", "1", "--json")
    records = json.loads(out)
    assert status == 0
    assert sorted(record["name"] for record in records) == sorted(set(NAMES))
    assert {(record["cases"], record["violations"]) for record in records} == {(4, 0)}
    assert all(re.match(r"Richards & (Kuzborskij|Rabbat) 2021, ", r["source"]) for r in records)


def test_processes_give_the_same_result(capsys):
    flags = "--only", "Theorem 5", "--cases", "4"
    assert verify(capsys, *flags, "--jobs", "2") == verify(capsys, *flags)


@pytest.mark.parametrize(
    ("cases", "printed", "message"),
    [
        ({"claim": Case(2, 1)}, 2, "claim is violated"),
        ({}, 2, "only 0 cases"),
        ({"claim": Case(0, 1)}, 0, "not reproduced"),
    ],
)
def test_any_problem_gives_a_failing_status(cases, printed, message, capsys, monkeypatch):
    family = Family([Statement("claim", "Paper, Lemma", "a ≤ b")], lambda *_: cases)
    example = Counterexample("Paper, Lemma", "x = 1", (2, 1), (1, 2))
    monkeypatch.setattr(suite, "FAMILIES", [family])
    monkeypatch.setattr(suite, "COUNTEREXAMPLES", [lambda: replace(example, printed=(printed, 1))])
    status, out, errors = verify(capsys, "--cases", "2")
    assert status == 1
    assert message in errors
    assert "Counterexamples" in out
    assert "No violation" not in out


def test_an_unknown_check_is_an_error(capsys):
    status, _, errors = verify(capsys, "--only", "Lemma 99")
    assert status == 1
    assert "No check has" in errors


def test_no_family_is_left_out_of_the_suite():
    found = pkgutil.walk_packages(stablegd.theory.__path__, "stablegd.theory.")
    for module in (pkgutil.resolve_name(info.name) for info in found):
        assert all(family in suite.FAMILIES for family in getattr(module, "FAMILIES", ()))
        assert set(getattr(module, "COUNTEREXAMPLES", ())) <= set(suite.COUNTEREXAMPLES)


def test_the_manual_maps_every_result_to_real_functions_and_checks():
    page = (Path(__file__).parents[2] / "docs" / "verify.md").read_text()
    listed = set()
    for row in re.findall(r"^\| (?:Kuzborskij|Rabbat), .*", page, re.MULTILINE):
        functions, checks = (re.findall("`(.*?)`", cell) for cell in row.split(" | ")[-2:])
        assert functions, row
        assert checks, row
        for path in functions:
            pkgutil.resolve_name(f"stablegd.{path}")
        listed.update(checks)
    assert listed == set(NAMES)
