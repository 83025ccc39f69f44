import csv
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from commands import command

import stablegd as sg

QUICK = ["--width", "32", "--steps", "40"]
HOSTILE = "<script>alert(1)</script>$x_"


def write_table(path, names, columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([names, *zip(*columns, strict=True)])
    return path


def results(out):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    with (out / "curves.csv").open() as file:
        curves = list(csv.DictReader(file))
    return json.loads((out / "summary.json").read_bytes(), parse_constant=refuse), curves


@pytest.fixture(scope="module")
def sample():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(60, 2))
    return X, 200_000 + 5000 * (np.sin(X[:, 0]) + X[:, 1] + 0.2 * generator.normal(size=60))


@pytest.fixture(scope="module")
def table(tmp_path_factory, sample):
    X, y = sample
    path = tmp_path_factory.mktemp("data") / "prices.csv"
    return write_table(path, ["a", f"b{HOSTILE}", f"price{HOSTILE}"], [*X.T, y])


@pytest.fixture(scope="module")
def out(tmp_path_factory, table):
    folder = tmp_path_factory.mktemp("results") / "new" / "folder"
    assert command("analyse", table, "--out", folder, *QUICK) == 0
    return folder


def test_the_results_are_those_of_the_library_on_the_scaled_table(out, sample, table, tmp_path):
    X, y = sample
    inputs = np.c_[(X - X.mean(0)) / X.std(0) / np.sqrt(2), np.full(60, 0.5)]
    step = 1 / np.linalg.eigvalsh(inputs.T @ inputs / 60)[-1]
    net = sg.TwoLayerNet.random(3, 32)
    arguments = net, inputs, (y - y.mean()) / y.std(), "squared", step, 40
    run, exact = sg.train(*arguments, sg.KFold(10)), sg.train(*arguments, sg.LeaveOneOut())
    summary, curves = results(out)
    assert summary["held_out_kind"] == "estimated"
    assert summary["held_out_risk"] == pytest.approx(exact.held_out_risk.min(), rel=0.03)
    assert summary["held_out_rmse"] == pytest.approx(
        y.std() * np.sqrt(2 * summary["held_out_risk"])
    )
    certified = [float(row["certified_risk"]) for row in curves[:10]]
    np.testing.assert_allclose(certified, sg.certify(run).risk[:10], rtol=1e-6)
    assert command("analyse", table, "--out", tmp_path, *QUICK, "--neighbours", 10) == 0
    summary, curves = results(tmp_path)
    assert summary["held_out_kind"] == "measured"
    assert {path.name for path in out.iterdir()} == {"summary.json", "curves.csv", "report.html"}
    assert (summary["rows"], summary["task"], summary["best_step"]) == (
        60,
        "regression",
        run.best_step,
    )
    np.testing.assert_allclose([float(r["held_out_risk"]) for r in curves], run.held_out_risk, 1e-4)
    assert summary["train_risk"] == pytest.approx(run.train_risk[run.best_step], rel=1e-4)
    rmse = y.std() * np.sqrt(2 * run.held_out_risk.min())
    assert summary["held_out_rmse"] == pytest.approx(rmse, rel=1e-4)


def test_the_baselines_are_scored_on_held_out_rows(out, sample):
    X, y = sample
    design = np.c_[X, np.ones(60)]
    hat = design @ np.linalg.pinv(design)
    left_out_error = np.sqrt(np.mean(((y - hat @ y) / (1 - np.diag(hat))) ** 2))
    baselines = results(out)[0]["baselines"]
    assert baselines["linear"]["held_out_rmse"] == pytest.approx(left_out_error, rel=0.04)
    assert y.std() < baselines["constant"]["held_out_rmse"] < 1.05 * y.std()


def test_a_bound_is_written_only_for_the_steps_that_it_covers(out):
    summary, curves = results(out)
    main_gap, safe_gap = summary["bounds"][0], summary["safe_run"]["bounds"][0]
    assert main_gap["name"] == "shallow_gap"
    assert not main_gap["applies"]
    assert "bound_shallow_gap" not in curves[0]
    filled = [int(row["step"]) for row in curves if row["safe_bound_shallow_gap"]]
    assert filled == list(range(safe_gap["applies_through"] + 1))
    assert 1 < len(filled) < len(curves)


def test_the_page_is_self_contained_and_escapes_column_names(out):
    page = (out / "report.html").read_text()
    assert "<script" not in page
    assert "price&lt;script&gt;" in page
    assert not re.search("src=|href=|url[(]|@import", page)
    assert page.count('<svg role="img"') >= 11
    assert all(re.fullmatch(r"[-\d MLHVhvz]*", d) for d in re.findall(r' d="([^"]*)"', page))


def test_the_page_opens_plainly_and_folds_the_lemmas_away(out):
    page, findings = (out / "report.html").read_text(), results(out)[0]["findings"]
    assert re.search(r"its learning rate is [\d.]+ times the safe one", findings[2])
    assert not re.search("its step|safe step|step size|steps of", " ".join(findings))
    assert page.index('class="findings"') < page.index("stablegd fit") < page.index("<h2>")
    assert re.search(r"Every bound</h2>\s*<details>", page)
    assert re.search(r"</details>\s*<h2>Settings", page)


def test_one_seed_gives_the_same_files_on_any_number_of_threads(out, table, tmp_path):
    assert command("analyse", table, "--out", tmp_path, *QUICK, "--jobs", 1) == 0
    for path in out.iterdir():
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()


def test_the_reading_options_give_the_clean_table_s_results(out, sample, tmp_path):
    rows = [f"{i};{a};{i % 7};{y};{b}" for i, (a, b, y) in enumerate(np.c_[sample])]
    text = "\n".join(["Prices;of;our;own;making", "tag;a;junk;price;größe", *rows, "60;1;1;void;1"])
    (path := tmp_path / "messy.txt").write_bytes(text.replace(".", ",").encode("cp850"))
    flags = ["--separator", "semicolon", "--encoding", "cp850", "--header", 2, "--decimal", "comma"]
    flags += ["--missing", "void", "--id", "tag", "--drop", "junk", "--target", "PRICE"]
    assert command("analyse", path, "--out", tmp_path, *QUICK, *flags, "--task", "regression") == 0
    summary, curves = results(tmp_path)
    assert summary["features"] == ["a", "größe"]
    assert curves == results(out)[1]


def test_codes_for_many_classes_are_taken_as_numbers_with_a_notice(sample, tmp_path):
    path = write_table(tmp_path / "codes.csv", list("aby"), [*sample[0].T, [0, 1, 2] * 20])
    assert command("analyse", path, "--out", tmp_path, *QUICK) == 0
    summary, _ = results(tmp_path)
    assert summary["task"] == "regression"
    assert "look like codes" in summary["notices"][0]


def test_it_says_when_the_risk_was_still_falling(table, tmp_path, capsys):
    assert command("analyse", table, "--out", tmp_path, "--width", 32, "--steps", 1) == 0
    said = capsys.readouterr().out.splitlines()
    assert "still falling" in said[2]
    assert "run `stablegd fit`" in said[-1]
    assert results(tmp_path)[0]["still_falling"]


def test_noise_stops_early_and_repeated_rows_force_folds(tmp_path, capsys):
    rows = np.random.default_rng(1).normal(size=(20, 9))
    path = write_table(tmp_path / "twins.csv", list("abcdefghy"), np.tile(rows, (2, 1)).T)
    assert command("analyse", path, "--out", tmp_path, "--width", 32, "--neighbours", "loo") == 0
    summary, _ = results(tmp_path)
    assert "20 row(s) repeat" in capsys.readouterr().out
    assert summary["settings"]["neighbours"] == "10 folds"
    assert summary["held_out_kind"] == "measured"
    assert summary["stop_reason"] == "no improvement"
    assert summary["held_out_risk"] > 0.3


def test_a_failed_audit_gives_way_to_folds(table, tmp_path, capsys):
    flags = ["--width", 4, "--trained", "both", "--steps", 600]
    assert command("analyse", table, "--out", tmp_path, *flags) == 0
    summary, curves = results(tmp_path)
    trusted = summary["estimate"]["trusted_through"]
    assert f"failed its audit after step {trusted}" in capsys.readouterr().out
    assert (summary["held_out_kind"], summary["certificate"]) == ("measured", None)
    assert sum(bool(row["estimated_risk"]) for row in curves) == trusted + 1 < len(curves)
    assert "this run trains both" in (tmp_path / "report.html").read_text()


def test_two_classes_use_the_logistic_loss(tmp_path):
    assert command("analyse", "--example", "breast_cancer", "--out", tmp_path, *QUICK) == 0
    summary, curves = results(tmp_path)
    assert (summary["task"], summary["classes"]) == ("classification", ["benign", "malignant"])
    assert float(curves[0]["train_risk"]) == pytest.approx(np.log(2), rel=1e-5)
    assert summary["held_out_error_rate"] < 0.1
    assert summary["baselines"]["constant"]["held_out_error_rate"] == pytest.approx(212 / 569)


def test_every_option_reaches_the_run(table, tmp_path):
    options = {"width": 16, "scaling": 0.75, "activation": "gelu", "loss": "log_cosh"}
    options |= {"trained": "both", "steps": 12, "seed": 3}
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    flags += ["--step", 0.25, "--neighbours", "loo", "--target", "A"]
    assert command("analyse", table, "--out", tmp_path, *flags) == 0
    summary, _ = results(tmp_path)
    assert summary["settings"] == options | {"step_size": 0.25, "neighbours": "leave-one-out"}
    assert summary["target"] == "a"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "nothing"], "no column 'nothing'"),
        (["--example", "diabetes"], "either a file or --example"),
        (["--decimal", "dash"], "Give point or comma"),
        (["--header", "first"], "line of the column names, or none"),
        (["--task", "classification"], "60 classes.*--task regression"),
        (["--step", "1000"], "diverged at step 1.*--step"),
        (["--step", "1000", "--trained", "both"], "diverged at step .*safe step size"),
        (["--step", "nan"], "step size is nan"),
        (["--width", "33"], "even width"),
        (["--width", "100000000000"], "GB of memory"),
        (["--steps", "100000000000000"], "GB of memory"),
        (["--activation", "relu"], "Choose one of: tanh"),
        (["--loss", "logistic"], "needs two classes"),
        (["--neighbours", "some"], "number of folds, loo or auto"),
        (["--neighbours", "61"], "Use fewer folds"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(table, tmp_path, capsys, flags, message):
    assert command("analyse", table, "--out", tmp_path / "out", *QUICK, *flags) == 1
    printed = capsys.readouterr()
    assert re.fullmatch(f"Error: .*{message}.*\n", printed.err)
    assert not printed.out
    assert not (tmp_path / "out").exists()


def test_bad_paths_are_refused_and_nothing_is_lost(table, tmp_path, capsys):
    assert command("analyse", tmp_path / "absent.csv", "--out", tmp_path) == 1
    assert "There is no file" in capsys.readouterr().err
    assert command("analyse", table, "--out", table / "below") == 1
    assert "is a file, not a folder" in capsys.readouterr().err
    source = tmp_path / "curves.csv"
    source.write_bytes(table.read_bytes())
    assert command("analyse", source, "--out", tmp_path) == 1
    assert "would replace" in capsys.readouterr().err
    assert source.read_bytes() == table.read_bytes()


def test_a_full_disk_leaves_the_earlier_results(table, tmp_path, monkeypatch, capsys):
    (tmp_path / "summary.json").write_text("earlier")
    synced = []

    def fail_on_the_last_file(descriptor):
        synced.append(descriptor)
        if len(synced) == 3:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_on_the_last_file)
    assert command("analyse", table, "--out", tmp_path, *QUICK, "--overwrite") == 1
    assert "No space left" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_terminal_gets_a_progress_bar(table, tmp_path):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "stablegd", "analyse", table, "--out", tmp_path, *QUICK]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(arguments, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # Linux reports the end of a terminal's output this way
            pass
    os.close(ours)
    assert process.returncode == 0
    assert b"Training" in shown
