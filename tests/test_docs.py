"""The manual's examples run, its links lead somewhere, and `help` explains every public name."""

import doctest
import inspect
import re
import shlex
from functools import cached_property
from pathlib import Path

import griffe
import lazy_loader
import pytest
import typer

import stablegd
from stablegd.cli.main import app, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The stub also lists the names that need an extra, which `__all__` leaves out.
*_, PUBLIC = lazy_loader.attach_stub("stablegd", stablegd.__file__)
# Only `from_torch` builds one, and its fields are not public. Its properties and methods are.
OPAQUE = {"TorchModel"}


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
    assert sorted(listed) == sorted(PUBLIC)


def test_the_reference_has_the_flags_of_every_command():
    listed = re.findall(r"<!-- flags: (\w+) -->", reference())
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)


def entries(thing, *kinds):
    """The names that have some text under the given sections of a Google-style docstring."""
    sections = griffe.Docstring(inspect.getdoc(thing) or "").parse("google", warnings=False)
    listed = [entry for part in sections if part.kind.value in kinds for entry in part.value]
    return {entry.name.lstrip("*") for entry in listed if entry.description}


def members(cls):
    """The public attributes of a class that stablegd defines, and no library's base class."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("stablegd.")]
    return {name: m for base in ours for name, m in vars(base).items() if not name.startswith("_")}


def functions(name):
    """A public function, or a public class's constructor and methods, by their names."""
    thing = getattr(stablegd, name)
    if not inspect.isclass(thing):
        return {name: thing}
    found = {f"{name}.{key}": getattr(thing, key, None) for key in members(thing)}
    if name not in OPAQUE and not issubclass(thing, BaseException):  # users build neither
        found[name] = thing.__init__
    return {
        key: function
        for key, function in found.items()
        if inspect.isroutine(function)
        and getattr(function, "__module__", "").startswith("stablegd.")
    }


def test_help_explains_every_field_and_property():
    unexplained = []
    for name in PUBLIC:
        cls = getattr(stablegd, name)
        if not inspect.isclass(cls):
            continue
        fields = getattr(cls, "__dataclass_fields__", getattr(cls, "_fields", ()))
        wanted = {field for field in fields if not field.startswith("_") and name not in OPAQUE}
        wanted |= {
            key
            for key, member in members(cls).items()
            if isinstance(member, property | cached_property)
            and not inspect.getdoc(getattr(cls, key))
        }
        wanted -= entries(cls, "attributes", "parameters")
        unexplained += [f"{name}.{field}" for field in sorted(wanted)]
    assert not unexplained, ", ".join(unexplained)


def test_help_explains_every_argument():
    unexplained = []
    for name in PUBLIC:
        thing = getattr(stablegd, name)
        assert thing.__doc__, name
        if function := functions(name).get(name):
            explained = entries(thing, "parameters", "attributes") | entries(function, "parameters")
            wanted = set(inspect.signature(function).parameters) - explained - {"self"}
            unexplained += [f"{name}({key})" for key in sorted(wanted) if not key.startswith("_")]
    assert not unexplained, ", ".join(unexplained)


def test_every_signature_prints_legibly():
    # An evaluated alias such as ArrayLike prints as hundreds of characters of NumPy's internals.
    illegible = [
        key
        for name in PUBLIC
        for key, function in functions(name).items()
        for parameter in inspect.signature(function).parameters.values()
        if len(str(parameter)) > 100 or re.search(r"numpy\.|stablegd\.| at 0x", str(parameter))
    ]
    assert not illegible, ", ".join(dict.fromkeys(illegible))
