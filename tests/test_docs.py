"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import shlex
from pathlib import Path

import pytest
import typer

import stablegd
from stablegd.cli.main import app, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def examples(page):
    return re.findall(r"^```(pycon|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_commands(text):
    for words in (shlex.split(line, comments=True) for line in text.splitlines()):
        if words and Path(words[0]).name == "stablegd":
            with pytest.raises(SystemExit) as stop:
                main(words[1:])
            assert stop.value.code == 0, words


def reference():
    return "".join(page.read_text() for page in PAGES if page.parent.name == "reference")


def page_name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=page_name)
def test_examples_run_in_order_and_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    names = {}
    for language, text in examples(page):
        if language == "sh":
            run_commands(text)
            continue
        test = doctest.DocTestParser().get_doctest(text, names, page.name, "", 0)
        assert runner.run(test, clear_globs=False).attempted
        names = test.globs
    assert not runner.failures


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_no_example_escapes_and_no_link_is_broken(page):
    unexecuted = blocks(page, "python") + blocks(page, "console")
    assert not unexecuted, "write examples as pycon or sh blocks, which are executed"
    links = re.findall(
        r"\]\((?!https?:)([^)#\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", page.read_text())
    )
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name_once():
    listed = re.findall(r"^::: stablegd\.(\w+)$", reference(), re.MULTILINE)
    assert sorted(listed) == sorted(stablegd.__all__)


def test_the_reference_has_the_flags_of_every_command():
    listed = re.findall(r"<!-- flags: (\w+) -->", reference())
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
