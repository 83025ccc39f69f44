"""A command replaces only its own files, works in a folder alone, and ends under a memory cap."""

import os
import subprocess
import sys

import numpy as np
import pytest
from commands import QUICK, command, refusal, write_csv

from stablegd.report.folder import working_in

SMALL = {"fit": QUICK, "analyse": ["--width", "16", "--steps", "20"]}


@pytest.fixture
def table(tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 40))
    return write_csv(tmp_path / "train.csv", {"x": x, "y": x + noise})


@pytest.mark.parametrize("name", ["report.html", "summary.json", "curves.csv"])
@pytest.mark.parametrize("job", SMALL)
def test_a_users_file_is_replaced_only_on_request(job, name, table, tmp_path, capsys):
    (mine := tmp_path / name).write_text("mine")
    arguments = job, table, "--out", tmp_path, *SMALL[job]
    assert f"{name} exists, and is not from" in refusal(capsys, *arguments)
    assert (mine.read_text(), sorted(os.listdir(tmp_path))) == ("mine", [name, "train.csv"])
    if name == "report.html":
        assert command(*arguments, "--overwrite") == 0
        assert "stablegd" in mine.read_text()


def test_predictions_replace_only_predictions(table, tmp_path, capsys):
    command("fit", table, "--out", tmp_path, *QUICK)
    arguments = "predict", tmp_path, write_csv(tmp_path / "new.csv", {"x": [1]}), "--out"
    before, out = table.read_bytes(), tmp_path / "out.csv"
    assert "--overwrite" in refusal(capsys, *arguments, table)
    assert table.read_bytes() == before
    assert (command(*arguments, out), command(*arguments, out)) == (0, 0)
    out.write_text(out.read_text().replace("\n", ",my remark\n"))
    assert "--overwrite" in refusal(capsys, *arguments, out)
    assert command(*arguments, out, "--overwrite") == 0


def test_a_study_spares_a_users_figure(tmp_path, capsys):
    (tmp_path / "width.png").write_text("mine")
    assert "--overwrite" in refusal(capsys, "study", "width", "--quick", "--out", tmp_path)


@pytest.mark.parametrize("job", SMALL)
def test_one_command_works_in_a_folder_at_a_time(job, table, tmp_path, capsys):
    with working_in(out := tmp_path / "a" / "b"):
        said = refusal(capsys, job, table, "--out", out, *SMALL[job], "--overwrite")
        assert "Another stablegd command is working in" in said
        assert os.listdir(out) == [".stablegd.lock"]
    assert os.listdir(tmp_path) == ["train.csv"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("kilobytes", [500_000, 900_000])
def test_under_a_memory_cap_a_fit_ends_with_a_model_or_a_message(kilobytes, table, tmp_path):
    fit = [sys.executable, "-m", "stablegd", "fit", table, "--out", tmp_path, "--width", "16"]
    capped = ["sh", "-c", f'ulimit -v {kilobytes}; exec "$@"', "sh", *fit]
    done = subprocess.run(capped, capture_output=True, text=True, timeout=120)
    if done.returncode:
        assert (done.returncode, done.stderr[:6], "memory" in done.stderr) == (1, "Error:", True)
    else:
        assert (tmp_path / "model.stablegd").exists()
