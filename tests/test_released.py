"""What the manual of the last release showed is still there: names, arguments, flags and keys.

fixtures/released-interface.json is `interface()` at that release. Refresh it at a release, with
`python tests/test_released.py`, and never to make these tests pass.
"""

import inspect
import json
import re
import zipfile
from pathlib import Path

import griffe
import pytest
import typer
from small_fits import classifier, mixed, regressor

import stablegd as sg
from stablegd.cli.main import app

FIXTURES = Path(__file__).parent / "fixtures"
REFERENCE = Path(sg.__file__).parents[2] / "docs" / "reference"
# Users build these. The other classes are results, which they only read.
BUILT = (
    "Algorithm Constants KFold LeaveGroupOut LeaveOneOut LinearModel LogCosh Monitor PseudoHuber "
    "ReplaceOne StableClassifier StableRegressor Teacher ThreeLayerNet TwoLayerNet"
)


def arguments(function):
    """Each argument as [name, whether it can be passed by position, its default]."""
    return [
        [p.name, p.kind is not p.KEYWORD_ONLY, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if p.kind is not p.VAR_KEYWORD
    ]


def documented(kind, options):
    """The attributes and methods that a class's entry in the reference shows."""
    sections = griffe.Docstring(inspect.getdoc(kind)).parse("google", warnings=False)
    found = {e.name for part in sections if part.kind.value == "attributes" for e in part.value}
    if listed := re.search(r"\bmembers: \[(.*?)\]", options):
        return sorted(found | set(listed[1].split(", ")))
    bases = kind.__mro__ if "inherited_members" in options else [kind]
    for base in (base for base in bases if base.__module__.startswith("stablegd.")):
        for name, member in vars(base).items():
            code = inspect.isroutine(member) or isinstance(member, property)
            if name[0] != "_" and code and member.__doc__ and not name.endswith("_request"):
                found.add(name)
    return sorted(found)


def interface():
    text = "".join(page.read_text() for page in sorted(REFERENCE.glob("*.md")))
    calls, attributes = {}, {}
    for name, options in re.findall(r"^::: stablegd\.(\w+)\n((?: +.*\n)*)", text, re.MULTILINE):
        thing = getattr(sg, name)
        if not inspect.isclass(thing) or name in BUILT.split():
            calls[name] = arguments(thing)
        if inspect.isclass(thing):
            attributes[name] = documented(thing, options)
            methods = {key: getattr(thing, key, None) for key in attributes[name]}
            calls |= {
                f"{name}.{key}": arguments(method)
                for key, method in methods.items()
                if inspect.isfunction(method) or inspect.ismethod(method)
            }
    flags = {
        name: {flag: repr(p.default) for p in command.params for flag in p.opts + p.secondary_opts}
        for name, command in typer.main.get_command(app).commands.items()
    }
    return {"calls": calls, "attributes": attributes, "flags": flags}


@pytest.fixture(scope="module")
def released():
    return json.loads((FIXTURES / "released-interface.json").read_text())


@pytest.fixture(scope="module")
def present():
    return interface()


def test_every_released_attribute_is_still_documented_and_there(released, present):
    for kind, attributes in released["attributes"].items():
        assert set(attributes) - set(present["attributes"][kind]) == set(), kind
    run = sg.train(sg.LinearModel.zeros(1), [1, 2, 3], [2, 4, 7], neighbours=sg.LeaveOneOut())
    for thing in (regressor().fit(*mixed()), classifier().fit(*mixed_classes()), run):
        assert [
            n for n in released["attributes"][type(thing).__name__] if not hasattr(thing, n)
        ] == []


def mixed_classes():
    X, y = mixed()
    return X, y > y.mean()


def test_every_released_call_still_binds_in_the_same_way(released, present):
    for name, old in released["calls"].items():
        new = present["calls"][name]
        positional = [argument[:2] for argument in old if argument[1]]
        assert [argument[:2] for argument in new[: len(positional)]] == positional, name
        defaults = {argument: default for argument, _, default in new}
        for argument, _, default in old:
            # An argument that was required may gain a default.
            assert default in (defaults.pop(argument), None), (name, argument)
        assert None not in defaults.values(), f"{name} has a new argument with no default"


def test_every_released_flag_is_there_with_its_default(released, present):
    for command, flags in released["flags"].items():
        assert flags.items() <= present["flags"][command].items(), command


def model_keys(path):
    def keys(value, prefix):
        if isinstance(value, list):
            return {key for entry in value for key in keys(entry, prefix)}
        if not isinstance(value, dict):
            return {prefix}
        by_column = prefix.endswith(("codes", "descriptions"))
        return {k for n in value for k in keys(value[n], f"{prefix}/{'*' if by_column else n}")}

    with zipfile.ZipFile(path) as archive:
        return set(archive.namelist()) | keys(json.loads(archive.read("model.json")), "")


@pytest.mark.parametrize("kind", ["regressor", "classifier", "grouped", "targets"])
def test_a_model_file_has_the_keys_of_format_3(tmp_path, kind):
    pinned = FIXTURES / f"format-3-{kind}.stablegd"
    sg.save_model(sg.load_model(pinned), tmp_path / "again", rows=kind == "grouped")
    assert model_keys(tmp_path / "again") == model_keys(pinned)


if __name__ == "__main__":
    text = json.dumps(interface(), indent=1, ensure_ascii=False)
    # One line for each call, class and command
    text = re.sub(r"\n {3,}|\n  (?=[]}])", " ", text)
    (FIXTURES / "released-interface.json").write_text(text + "\n")
