"""Whatever fails around a command, no result is lost, and none passes for another."""

import errno
import io
import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import QUICK, command, numbers, read_csv, refusal, write_csv

import stablegd as sg
from stablegd.apps.studies.study import StudyResult
from stablegd.report.authors import author_of
from stablegd.training.engine import Engine

FLAGS = {"fit": QUICK, "analyse": ["--width", 4, "--steps", 8, "--neighbours", 3]}
STUDY = ["study", "width", "--quick", "--seeds", 2]
REPORT = ["curves.csv", "report.html", "rows.csv", "summary.json"]
X = np.random.default_rng(0).normal(size=(40, 2))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    columns = {"a": X[:, 0], "b": X[:, 1], "y": X[:, 0] - X[:, 1] ** 2}
    return write_csv(tmp_path_factory.mktemp("data") / "t.csv", columns)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, table):
    folder = tmp_path_factory.mktemp("finished")
    for name, flags in FLAGS.items():
        assert command(name, table, "--out", folder / name, *flags) == 0
    return folder


@pytest.fixture
def folders(finished, tmp_path):
    """A test's own copy of a fit's folder and of an analysis's."""
    return {name: shutil.copytree(finished / name, tmp_path / name) for name in FLAGS}


@pytest.fixture
def untrained(monkeypatch):
    monkeypatch.setattr(Engine, "run", lambda *_: pytest.fail("training began"))


@pytest.fixture(scope="module")
def run():
    return sg.train(sg.TwoLayerNet.random(2, 4), X, X[:, 0], steps=2)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def refit(table, out):
    """Arguments for a fit that can be told from the earlier one by its 3 steps."""
    return "fit", table, "--out", out, "--overwrite", *QUICK, "--steps", 3


def steps_of(folder):
    return sg.load_model(folder / "model.stablegd").n_iter_


def raising(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


def lock(monkeypatch, locked):
    """As on Windows, a file that is open elsewhere can be neither moved nor replaced."""
    replace = os.replace

    def refusing(source, target):
        if locked in (Path(source), Path(target)):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)


@pytest.mark.parametrize(("first", "second"), [("fit", "analyse"), ("analyse", "fit")])
def test_another_commands_results_are_replaced_only_on_request(
    first, second, folders, table, capsys
):
    out, before = folders[first], contents(folders[first])
    arguments = second, table, "--out", out, *FLAGS[second]
    assert re.search(f"by `stablegd {first}`. Give --overwrite to", refusal(capsys, *arguments))
    assert contents(out) == before
    assert command(*arguments, "--overwrite") == 0
    assert author_of(out / "report.html") == f"stablegd {second}"
    assert sorted(os.listdir(out)) == sorted([*REPORT, "model.stablegd"])
    if first == "fit":
        assert contents(out)["model.stablegd"] == before["model.stablegd"]
        assert "not describe an earlier fit's model.stablegd or rows.csv" in capsys.readouterr().out


def test_every_file_tells_who_wrote_it(finished, table):
    for name in FLAGS:
        assert {author_of(path) for path in (finished / name).iterdir()} == {f"stablegd {name}"}
    assert author_of(table) is None


def test_an_analysis_replaces_an_earlier_one(folders, table):
    assert (
        command("analyse", table, "--out", folders["analyse"], *FLAGS["analyse"], "--seed", 1) == 0
    )
    assert json.loads(contents(folders["analyse"])["summary.json"])["settings"]["seed"] == 1


def test_no_other_writer_replaces_a_report(folders, table, run, capsys):
    out, before = folders["fit"], contents(folders["fit"])
    assert "`stablegd fit`" in refusal(capsys, "predict", out, table, "--out", out / "rows.csv")
    with pytest.raises(sg.InputError, match="`stablegd fit`"):
        run.report(out / "report.html")
    analysis = sg.analyse(X, X[:, 0], width=4, steps=2, neighbours=2)
    with pytest.raises(sg.InputError, match="`overwrite=True`"):
        analysis.report(out)
    assert contents(out) == before
    for _ in range(2):
        assert command("predict", out, table, "--out", out / "width.csv") == 0
    assert "`stablegd predict`" in refusal(capsys, *STUDY, "--out", out)


def test_a_report_from_python_does_not_pass_for_that_of_another_model(folders):
    model = sg.StableRegressor(width=4, max_steps=2, neighbours=2, activation="tanh")
    assessment = sg.assess(model.fit(X, X[:, 0]), X, X[:, 0])
    with pytest.raises(sg.InputError, match="`stablegd analyse`"):
        assessment.report(folders["analyse"])
    with pytest.warns(sg.Notice, match="not the model that this report describes"):
        assessment.report(folders["fit"])


@pytest.mark.usefixtures("untrained")
def test_a_disk_that_takes_nothing_is_found_before_the_work(
    finished, table, run, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(Path, "write_bytes", raising(OSError(errno.ENOSPC, "No space left")))
    monkeypatch.setattr("stablegd.estimators.model_file.read_model", raising(AssertionError))
    for start in (["fit", table], ["analyse", table], STUDY, ["predict", finished / "fit", table]):
        line = refusal(capsys, *start, "--out", tmp_path / "new" / "out")
        assert re.search("Cannot write to .*new.*No space left. Free some space", line)
    with pytest.raises(sg.InputError, match=r"run\.html: No space left"):
        run.report(tmp_path / "run.html")
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.usefixtures("untrained")
def test_a_place_that_cannot_be_made_is_found_before_the_work(table, tmp_path, capsys):
    (tmp_path / "link").symlink_to(tmp_path / "gone")
    assert "broken link" in refusal(capsys, "fit", table, "--out", tmp_path / "link" / "out")
    assert "too long" in refusal(capsys, "fit", table, "--out", tmp_path / "new" / ("a" * 300))
    assert "Cannot write" in refusal(capsys, "fit", table, "--out", "/proc/results")


@pytest.mark.parametrize(
    ("failing", "error", "status", "made"),
    [
        ("figures.risks", OverflowError("too far"), 1, ["curves.csv", "rows.csv", "summary.json"]),
        ("assessment.measure_importance", MemoryError(), 1, []),
        ("assessment.measure_importance", KeyboardInterrupt(), 130, []),
        ("figures.risks", KeyboardInterrupt(), 130, ["curves.csv", "rows.csv", "summary.json"]),
    ],
)
def test_a_failure_after_training_keeps_the_model_apart_from_the_earlier_report(
    failing, error, status, made, folders, table, monkeypatch, capsys
):
    out, before = folders["fit"], contents(folders["fit"])
    monkeypatch.setattr(f"stablegd.apps.fit.{failing}", raising(error))
    assert command(*refit(table, out)) == status
    (line,), (earlier,) = capsys.readouterr().err.splitlines(), out.glob("earlier-*")
    assert steps_of(out) == 3
    assert f"The model is saved as {out / 'model.stablegd'}" in line
    assert ("report.html could not be made" if status == 1 else "Interrupted before") in line
    assert "No training was kept" not in line
    assert sorted(contents(out)) == sorted([*made, "model.stablegd"])
    assert str(earlier) in line
    assert contents(earlier) == {name: before[name] for name in REPORT}


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_while_the_model_is_saved_waits_for_it(table, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGINT))
    assert command(*refit(table, tmp_path)) == 130
    assert (os.listdir(tmp_path), steps_of(tmp_path)) == (["model.stablegd"], 3)


def test_a_locked_file_is_named_and_costs_nothing(folders, table, tmp_path, monkeypatch, capsys):
    out, before = folders["fit"], contents(folders["fit"])
    lock(monkeypatch, out / "rows.csv")
    line = refusal(capsys, *refit(table, out))
    (spare,) = tmp_path.glob("stablegd-rescued-*")
    assert f"Cannot write to {out / 'rows.csv'}: Access is denied. Close any program" in line
    assert f"{out / 'rows.csv'} is still that of an earlier run" in line
    assert f"rows.csv went to {spare}" in line
    assert steps_of(out) == json.loads(contents(out)["summary.json"])["steps"] == 3
    assert [name for name, now in contents(out).items() if now == before[name]] == ["rows.csv"]
    assert len(read_csv(spare / "rows.csv")["given"]) == 40


@pytest.mark.parametrize(("name", "locked"), [("fit", "model.stablegd"), ("analyse", "curves.csv")])
def test_results_that_the_folder_refuses_go_whole_to_another(
    name, locked, folders, table, tmp_path, monkeypatch, capsys
):
    out, before = folders[name], contents(folders[name])
    lock(monkeypatch, out / locked)
    line = refusal(capsys, name, table, "--out", out, *FLAGS[name], "--overwrite", "--seed", 1)
    (spare,) = tmp_path.glob("stablegd-rescued-*")
    assert f"Cannot write to {out / locked}" in line
    assert str(spare) in line
    assert contents(out) == before
    assert sorted(contents(spare)) == sorted(before)
    assert json.loads(contents(spare)["summary.json"])["settings"]["seed"] == 1


def test_two_fits_into_one_folder_keep_both_models(finished, table, tmp_path, monkeypatch, capsys):
    out, train = tmp_path / "out", Engine.run

    def overtaken(*arguments):
        shutil.copytree(finished / "fit", out, dirs_exist_ok=True)
        return train(*arguments)

    monkeypatch.setattr(Engine, "run", overtaken)
    assert "File exists" in refusal(capsys, "fit", table, "--out", out, *QUICK, "--steps", 3)
    assert contents(out) == contents(finished / "fit")
    assert [steps_of(spare) for spare in tmp_path.glob("stablegd-rescued-*")] == [3]


def test_a_figure_that_fails_does_not_cost_the_numbers(folders, table, monkeypatch, capsys):
    out = folders["analyse"]
    monkeypatch.setattr("stablegd.apps.analyse.figures.risks", raising(OverflowError("too far")))
    line = refusal(capsys, "analyse", table, "--out", out, *FLAGS["analyse"])
    assert "report.html could not be made (OverflowError: too far)" in line
    assert sorted(contents(out)) == ["curves.csv", "summary.json"]
    assert [path.name for path in out.glob("earlier-*/*")] == ["report.html"]

    monkeypatch.setattr(StudyResult, "plot", raising(OverflowError("too far")))
    assert "width.svg could not be made" in refusal(capsys, *STUDY, "--out", out)
    assert set(read_csv(out / "width.csv")["seed"]) == {"0", "1"}
    assert author_of(out / "width.csv") == "stablegd study"


def test_a_target_near_the_largest_float_gets_its_whole_report(tmp_path):
    y = 1.7e308 * (X[:, 0] / np.abs(X[:, 0]).max())
    file = write_csv(tmp_path / "t.csv", {"a": X[:, 0], "y": y})
    assert command("fit", file, "--out", tmp_path / "out", *QUICK) == 0
    assert sorted(contents(tmp_path / "out")) == sorted([*REPORT, "model.stablegd"])
    assert numbers(read_csv(tmp_path / "out" / "rows.csv")["given"]) == y.tolist()


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_outputs_get_the_permissions_of_any_new_file(folders, table, run):
    out, usual = folders["fit"], os.umask(0o002)
    try:
        assert command(*refit(table, out)) == 0
        assert command("predict", out, table, "--out", out / "predictions.csv") == 0
        run.report(out / "run.html")
    finally:
        os.umask(usual)
    assert [stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()] == [0o664] * 7


def test_a_job_completes_though_nobody_reads_what_it_prints(table, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    code = (
        "from stablegd.training import forecast\n"
        "forecast._LONG_SECONDS = forecast._PLAINLY_SHORT = 0\n"
        "from stablegd.cli.main import main; main()"
    )
    arguments = [sys.executable, "-c", code, *map(str, refit(table, tmp_path))]
    done = subprocess.run(arguments, stdout=writing, stderr=writing)
    os.close(writing)
    assert (done.returncode, steps_of(tmp_path)) == (0, 3)
    assert (tmp_path / "report.html").exists()


def test_a_job_completes_without_any_streams(table, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert (command(*refit(table, tmp_path)), steps_of(tmp_path)) == (0, 3)


def test_output_lost_to_a_full_disk_is_an_error(finished, table, tmp_path, monkeypatch, capsys):
    class Full(io.StringIO):
        write = raising(OSError(errno.ENOSPC, "No space left"))

    monkeypatch.setattr(sys, "stdout", Full())
    line = refusal(capsys, "predict", finished / "fit", table, "--out", tmp_path / "p.csv")
    assert "standard output is incomplete: No space left" in line
    assert len(read_csv(tmp_path / "p.csv")["prediction"]) == 40
