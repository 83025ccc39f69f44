"""What a release promised is still there: its names, arguments, flags and stored keys.

fixtures/released-interface.json is `interface()` at the last release. Refresh it at a release, with
`python tests/test_released.py`, and never to make these tests pass.
"""

import dataclasses
import inspect
import json
import pkgutil
import re
import zipfile
from pathlib import Path

import long_jobs
import numpy as np
import pytest
import typer
from small_fits import blobs, classifier, mixed, regressor

import stablegd as sg
from stablegd.cli.main import app

FIXTURES = Path(__file__).parent / "fixtures"
# Users are handed these, whether or not they can import them.
RESULTS = (
    "Audit Certificate Complexity ErrorDecomposition Interpolant "
    "LeaveOneOutEstimate LimitKernel Linearisation Oracle TorchModel"
)
UNRELEASED = {"advance", "derivative_bounds", "kinks", "layers", "layout", "network", "read"}


def arguments(function):
    """Each argument as [name, whether it can be passed by position, its default]."""
    return [
        [p.name, p.kind is not p.KEYWORD_ONLY, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    found = dict.fromkeys(field.name for field in fields)
    for name in dir(kind):
        member = getattr(kind, name, None)
        if inspect.isroutine(member) and callable(member):
            if str(getattr(member, "__module__", "")).startswith("stablegd"):
                found[name] = arguments(member)
        elif any(name in vars(k) for k in kind.__mro__ if k.__module__.startswith("stablegd")):
            found[name] = None
    return {n: found[n] for n in sorted(found) if n[0] != "_" and n not in UNRELEASED}


def interface():
    found = {name: getattr(sg, name) for name in sg.__all__}
    for info in pkgutil.walk_packages(sg.__path__, "stablegd."):
        if not info.name.endswith("__main__"):
            names = vars(pkgutil.resolve_name(info.name))
            found |= {name: names[name] for name in RESULTS.split() if name in names}
    calls, attributes = {}, {}
    for name, thing in found.items():
        built_by_users = name not in RESULTS.split() and name not in ("Interrupted", "Model")
        if built_by_users and inspect.isfunction(getattr(thing, "__init__", None)):
            calls[name] = arguments(thing)
        if inspect.isclass(thing):
            listed = members(thing)
            attributes[name] = list(listed)
            calls |= {f"{name}.{key}": value for key, value in listed.items() if value}
        else:
            calls[name] = arguments(thing)
    for fitted in (regressor().fit(*mixed()), classifier().fit(*blobs())):
        attributes[type(fitted).__name__] += [n for n in dir(fitted) if n[0] != "_" == n[-1]]
    flags = {
        name: {flag: repr(p.default) for p in command.params for flag in p.opts + p.secondary_opts}
        for name, command in typer.main.get_command(app).commands.items()
    }
    return {"names": sg.__all__, "calls": calls, "attributes": attributes, "flags": flags}


@pytest.fixture(scope="module")
def released():
    return json.loads((FIXTURES / "released-interface.json").read_text())


@pytest.fixture(scope="module")
def present():
    return interface()


def test_every_released_name_and_attribute_is_there(released, present):
    assert set(released["names"]) <= set(present["names"])
    for kind, attributes in released["attributes"].items():
        assert set(attributes) - set(present["attributes"][kind]) == set(), kind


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


def test_a_checkpoint_has_the_keys_of_format_1(tmp_path):
    long_jobs.train(checkpoint_folder=tmp_path)
    with (
        np.load(tmp_path / "checkpoint.npz") as written,
        np.load(FIXTURES / "checkpoint-format-1.npz") as pinned,
    ):
        assert written["format_version"] == pinned["format_version"]
        now, then = ({k for k in file if not k.startswith("kept/")} for file in (written, pinned))
    assert now == then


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


@pytest.mark.parametrize("kind", ["regressor", "classifier", "grouped"])
def test_a_model_file_has_the_keys_of_format_2(tmp_path, kind):
    pinned = FIXTURES / f"format-2-{kind}.stablegd"
    sg.save_model(sg.load_model(pinned), tmp_path / "again")
    assert model_keys(tmp_path / "again") == model_keys(pinned)


if __name__ == "__main__":
    text = json.dumps(interface(), indent=1, ensure_ascii=False)
    # One line for each call, class and command
    text = re.sub(r"\n {3,}|\n  (?=[]}])", " ", text)
    (FIXTURES / "released-interface.json").write_text(text + "\n")
