"""The studies' tables against independent computations, their statistics, and the command."""

import functools
from xml.etree import ElementTree

import numpy as np
import oracles
import pandas as pd
import pytest
from scipy import optimize

import stablegd as sg
from stablegd.apps.studies import plots, summary
from stablegd.apps.studies.teacher import Teacher
from stablegd.cli.papers import study
from stablegd.models.three_layer import ThreeLayerNet

NAMES = ["width", "scaling", "stability", "consistency", "oracle"]


@functools.cache
def table_of(name):
    return sg.study(name, seeds=2, seed=5, quick=True, n_jobs=1).table


def row_of(name, **setting):
    table = table_of(name)
    (row,) = table[(table[list(setting)] == pd.Series(setting)).all(axis=1)].itertuples()
    return row


def descended(start, X, y, step_size, steps):
    return start.with_parameters(oracles.descend(start, X, y, "squared", [step_size] * steps)[-1])


def risk(net, X, y):
    return np.mean((net.predict(X) - y) ** 2) / 2


def test_width_matches_a_dense_hessian_and_jacobian():
    row, start = row_of("width", seed=6, width=8), sg.TwoLayerNet.random(4, 8, 6)
    X, y = Teacher.random(4, seed=6).sample(row.rows, 6)
    end = descended(start, X, y, 1.0, int(row.horizon))
    before, after = oracles.jacobian(start, X), oracles.jacobian(end, X)
    drift = np.abs(np.linalg.eigvalsh(after @ after.T - before @ before.T)).max() / row.rows
    assert row.kernel_drift_measured == pytest.approx(drift)
    assert row.smallest_eigenvalue_measured == pytest.approx(oracles.eigenvalue_range(end, X, y)[0])
    moved, curvature = np.linalg.norm(end.hidden - start.hidden), 4 / np.sqrt(27 * 8)
    assert row.kernel_drift_bound == pytest.approx(2 * curvature * moved)


@pytest.mark.parametrize(
    ("signs", "mean_weight", "slope"),
    [([-1, 1], 0.0, -1), ([1], 0.0, -1), ([-1, 1], 0.7, -1), ([1], 0.7, -0.5)],
)
def test_the_kernel_drifts_as_one_over_width_with_either_symmetry_and_no_pairs(
    signs, mean_weight, slope
):
    X, y = Teacher.random(4).sample(20)

    def drift(width, seed):
        rng = np.random.default_rng(seed)
        start = sg.TwoLayerNet(rng.normal(mean_weight, 1, (width, 4)), rng.choice(signs, width))
        # Every start is given the same errors, so that only the symmetry differs.
        end = sg.train(start, X, y + start.predict(X), step_size=1.0, steps=30, n_jobs=1).model
        return np.linalg.norm(sg.tangent_kernel(end, X) - sg.tangent_kernel(start, X), 2)

    narrow, wide = (np.mean([drift(width, seed) for seed in range(6)]) for width in (64, 4096))
    assert np.log(wide / narrow) / np.log(64) == pytest.approx(slope, abs=0.15)


@pytest.mark.parametrize(("layers", "word"), [(2, "two"), (3, "three")])
def test_scaling_matches_a_separate_run_and_its_bounds(layers, word):
    row = row_of("scaling", seed=5, layers=layers, scaling=0.75)
    inputs, targets = Teacher.random(4, seed=5).sample(row.rows + 2000, 5)
    X, y = inputs[: row.rows], targets[: row.rows]
    start = sg.TwoLayerNet.random(4, row.width, 5, scaling=0.75, trained="both")
    if layers == 3:
        start = ThreeLayerNet.random(4, row.width, 5, scaling=0.75)
    test = inputs[row.rows :], targets[row.rows :]
    run = sg.train(start, X, y, step_size=row.step_size, steps=row.steps, test=test)
    product = run.model.hessian_operator(X, y)
    hessian = np.array([product(unit) for unit in np.eye(start.parameters.size)])
    assert row.smallest_eigenvalue_measured == pytest.approx(np.linalg.eigvalsh(hessian)[0])
    assert row.test_risk_measured == pytest.approx(run.test_risk[-1])
    lengths = np.linalg.norm(run.model.layers.hidden - start.layers.hidden, axis=1)
    weight = row.width**-0.75 * np.abs(run.model.output - start.output) @ lengths
    assert row.total_weight_measured == pytest.approx(weight)
    theorem = oracles.named_bounds(run)[f"{word}_layer_smallest_eigenvalue"]
    assert row.smallest_eigenvalue_bound == pytest.approx(theorem.value)
    assert (theorem.applies, theorem.vacuous) == (True, False)


def test_stability_matches_refits_with_one_row_redrawn():
    row = row_of("stability", seed=5, rows=8, horizon=1.0)
    inputs, targets = Teacher.random(4, seed=5).sample(12, 5)
    start, X, y = sg.TwoLayerNet.random(4, row.width, 5), inputs[4:], targets[4:]
    full, distances, gaps = descended(start, X, y, 0.25, 4), [], []
    for i in range(4):
        other_X, other_y = X.copy(), y.copy()
        other_X[i], other_y[i] = inputs[i], targets[i]
        other = descended(start, other_X, other_y, 0.25, 4)
        distances.append(np.sum((other.hidden - full.hidden) ** 2))
        gaps.append(risk(other, X[[i]], y[i]) - risk(full, X[[i]], y[i]))
    assert row.stability_measured == pytest.approx(np.mean(distances))
    assert row.gap_measured == pytest.approx(np.mean(gaps))
    # A width of 32 covers the first steps only, and the table must say so.
    assert set(table_of("stability")["gap_bound_applies"]) == {True, False}


def test_consistency_stops_by_the_rule_within_the_theorems_hypotheses():
    table, row = table_of("consistency"), row_of("consistency", seed=5, rows=16)
    np.testing.assert_array_equal(table["stopped_horizon"], np.floor(4 * table["rows"] ** 0.5) / 4)
    np.testing.assert_array_equal(table["long_horizon"], 32 * table["rows"])
    assert table["stopped_excess_risk_bound_applies"].all()

    start = sg.TwoLayerNet.random(8, row.width, 5)
    teacher = Teacher.near(start, 0.5, 5, noise=0.35)
    X, y = teacher.sample(116, 5)
    for name, step_size, steps in (("stopped", 0.25, 16), ("long", 8.0, 64)):
        end = descended(start, X[:16], y[:16], step_size, steps)
        excess = risk(end, X[16:], teacher.net.predict(X[16:]))
        assert getattr(row, f"{name}_excess_risk_measured") == pytest.approx(excess, rel=1e-3)


def test_the_oracle_matches_a_separate_minimiser():
    row, start = row_of("oracle", seed=5, width=8), sg.TwoLayerNet.random(8, 8, 5)
    X, y = Teacher.random(8, seed=5).sample(row.rows, 5)
    strength = 1 / row.horizon + 4 / np.sqrt(27 * 8) * np.sqrt(np.mean(y**2))

    def residuals(move):
        errors = start.with_parameters(start.parameters + move).predict(X) - y
        return np.r_[errors / np.sqrt(len(y)), np.sqrt(strength) * move]

    least = optimize.least_squares(residuals, np.zeros(64)).cost
    assert row.oracle_measured == pytest.approx(least, rel=1e-4)
    assert not row.oracle_by_limit_kernel_bound_applies


@pytest.mark.parametrize(
    ("name", "measured", "bound"),
    [
        ("width", "smallest_eigenvalue", "smallest_eigenvalue"),
        ("width", "kernel_drift", "kernel_drift"),
        ("scaling", "smallest_eigenvalue", "smallest_eigenvalue"),
        ("oracle", "oracle", "oracle_by_empirical_kernel"),
        ("oracle", "oracle", "oracle_by_linearisation"),
    ],
)
def test_a_bound_on_one_sample_holds_in_every_row(name, measured, bound):
    table, sign = table_of(name), -1 if "eigenvalue" in bound else 1
    assert table[f"{bound}_bound_applies"].all()
    assert (sign * table[f"{measured}_measured"] <= sign * table[f"{bound}_bound"]).all()


def power_law(rng, seeds, exponent, scatter):
    x, seed = np.meshgrid([1.0, 2, 4, 8], range(seeds))
    # Each seed has its own level, which moves all of its points together.
    y = x**exponent * np.exp(rng.normal(0, 0.3, (seeds, 1)) + rng.normal(0, scatter, x.shape))
    return pd.DataFrame({"seed": seed.ravel(), "x": x.ravel(), "y": y.ravel()})


def test_a_slopes_error_matches_its_scatter_over_repeats():
    rng = np.random.default_rng(0)
    slopes = [summary.fit_slope(power_law(rng, 10, -0.5, 0.1), "x", "y") for _ in range(200)]
    values, errors = np.array([(slope.value, slope.error) for slope in slopes]).T
    assert values.mean() == pytest.approx(-0.5, abs=0.005)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(values.std(), rel=0.15)
    covered = np.mean([slope.interval[0] < -0.5 < slope.interval[1] for slope in slopes])
    assert 0.9 <= covered < 1


def test_the_reading_says_when_a_slope_disagrees_or_does_not_exist():
    table = power_law(np.random.default_rng(1), 10, -1.0, 0.05)
    slope = summary.fit_slope(table, "x", "y")
    assert "inside the 95% interval" in summary.verdict("y", slope, -1)
    assert summary.verdict("y", slope, -0.5).endswith("below.")
    assert "They disagree" in summary.verdict("y", slope, -2)
    assert summary.fit_slope(table, "x", "y", sign=-1) is None
    assert summary.fit_slope(table[table["x"] == 1], "x", "y") is None
    assert "no slope" in summary.verdict("y", None, -1)


def test_a_bound_counts_and_is_dashed_only_where_it_applies_with_every_seed():
    table = power_law(np.random.default_rng(2), 3, 1.0, 0.1)
    fails = (table["x"] == 8) | ((table["x"] == 4) & (table["seed"] == 1))
    table = table.assign(b=table["y"] * table["x"] * 0.75, b_applies=~fails, b_vacuous=False)
    assert summary.looseness("B", table, ["x"], "y", "b") == (
        "B applies at 2 of 4 settings, and is 0.75 to 1.5 times the measured mean. "
        "The measured mean breaks it at 1 of them."
    )
    assert "1 of 12" in summary.unconverged(table.assign(ok=table.index > 0), "ok", "it")[0]

    _, (panel,) = plots.figure_of(table, "")
    plots.bound(panel, table, "x", "b", "B")
    drawn = {line.get_linestyle(): np.isfinite(line.get_ydata()).tolist() for line in panel.lines}
    assert drawn["--"] == [True, True, False, False]
    assert drawn[":"] == [False, True, True, True]

    plots.measured(panel, table, "x", "y")
    bars = np.array(panel.collections[0].get_segments())[:, :, 1]
    mean, error = table.groupby("x")["y"].agg(["mean", "sem"]).to_numpy().T
    np.testing.assert_allclose(bars, np.c_[mean - error, mean + error])


@pytest.mark.parametrize("name", NAMES[1:])
def test_each_table_can_be_drawn_and_read(name):
    found = sg.StudyResult(name, table_of(name))
    for panel in found.plot().axes:
        assert any("measured" in label for label in panel.get_legend_handles_labels()[1])
    text = found.summary()
    assert "predicted" in text
    assert "nan" not in text.split()


def test_the_command_writes_the_same_table_on_two_threads_with_its_reading(tmp_path, capsys):
    study("width", tmp_path / "out", seeds=2, seed=5, jobs=2, quick=True)
    files = {path.name: path for path in (tmp_path / "out").iterdir()}
    assert sorted(files) == ["width.csv", "width.png", "width.svg"]
    assert files["width.csv"].read_text() == table_of("width").to_csv(
        index=False, lineterminator="\n"
    )
    written = pd.read_csv(files["width.csv"])
    assert files["width.png"].read_bytes().startswith(b"\x89PNG")
    assert "standard error" in "".join(ElementTree.parse(files["width.svg"]).getroot().itertext())
    shown = capsys.readouterr()
    assert f"slope {summary.fit_slope(written, 'width', 'kernel_drift_measured')}" in shown.out
    assert "too small" in shown.out
    assert not shown.err


def test_bad_requests_are_refused_before_any_work(tmp_path):
    with pytest.raises(sg.InputError, match=f"'depth'. Choose one of: {', '.join(NAMES)}"):
        study("depth", tmp_path / "out")
    (tmp_path / "file").touch()
    with pytest.raises(sg.InputError, match="not a folder"):
        study("width", tmp_path / "file")
    with pytest.raises(sg.InputError, match="number of seeds"):
        sg.study("width", seeds=1)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
