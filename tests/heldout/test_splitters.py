"""scikit-learn's splitters as neighbours, against refits on exactly their training rows."""

import warnings

import numpy as np
import pytest
import torch
from plain_loops import convolutional, images, plain_loop
from sklearn import model_selection as splitters

import stablegd as sg

GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.normal(size=(24, 3)), GENERATOR.normal(size=24)
GROUPS, ROWS = np.arange(24) // 4, np.arange(24)
NET = sg.TwoLayerNet.random(3, 8)


def train(neighbours, X=X, y=Y, model=NET, **options):
    return sg.train(model, X, y, step_size=0.3, steps=6, neighbours=neighbours, **options)


@pytest.mark.parametrize("model", [NET, sg.LinearModel.zeros(3)], ids=["kernel", "numpy"])
@pytest.mark.parametrize(
    "splitter",
    [
        splitters.KFold(3, shuffle=True, random_state=1),
        splitters.PredefinedSplit(ROWS % 4 - 1),
        splitters.TimeSeriesSplit(3, gap=2, max_train_size=9),
        list(splitters.GroupKFold(3).split(X, Y, GROUPS)),
    ],
    ids=["folds", "predefined", "time", "groups"],
)
def test_each_neighbour_trains_on_its_training_rows_alone(model, splitter):
    losses = np.full(24, np.nan)
    for rows, tested in splitter if isinstance(splitter, list) else splitter.split(X):
        # A neighbour keeps the full run's divisor.
        refit = sg.train(model, X[rows], Y[rows], step_size=0.3 * len(rows) / 24, steps=6)
        losses[tested] = (refit.model.predict(X[tested]) - Y[tested]) ** 2 / 2
    run = train(splitter, model=model)
    assert run.held_out_rows.tolist() == np.flatnonzero(~np.isnan(losses)).tolist()
    assert run.held_out_risk[-1] == pytest.approx(np.nanmean(losses), rel=1e-10)
    assert np.array_equal(train(run.neighbours, model=model).held_out_risk, run.held_out_risk)


def test_a_module_never_sees_the_future():
    (inputs, labels), module = images(), convolutional(norm=True)
    algorithm = sg.Algorithm(lambda m: torch.optim.SGD(m.parameters(), 0.1), batch_size=20)
    splitter, loss = splitters.TimeSeriesSplit(2), torch.nn.CrossEntropyLoss()
    run = sg.train(
        sg.from_torch(module), inputs, labels, loss, None, 4, splitter, algorithm=algorithm
    )
    losses = []
    for rows, tested in splitter.split(inputs):
        refit = plain_loop(module, inputs, labels, algorithm, 4, np.arange(len(rows), 40))
        losses.append(loss(refit(inputs[tested]), labels[tested]).item())
    assert run.held_out_risk[-1] == pytest.approx(np.mean(losses), rel=1e-8)


@pytest.mark.parametrize(("loss", "one_hot"), [("softmax", False), ("squared", True)])
def test_a_stratified_splitter_is_given_class_labels(loss, one_hot):
    labels, splitter = GENERATOR.permutation(24) % 3, splitters.StratifiedKFold(4)
    y = np.eye(3)[labels] if one_hot else labels
    run = train(splitter, y=y, model=sg.LinearModel(np.zeros((3, 3))), loss=loss)
    assert np.array_equal(run.neighbours.tests, [test for _, test in splitter.split(X, labels)])


@pytest.mark.parametrize(
    ("neighbours", "message"),
    [
        (splitters.RepeatedKFold(n_splits=2, n_repeats=2), "test sets overlap"),
        (splitters.GroupKFold(2), r"as groups="),
        (splitters.StratifiedKFold(2), "cannot split these rows"),
        (splitters.KFold, "a scikit-learn splitter"),
        ([(ROWS, ROWS[:2])], "both trains and tests on row 0"),
        ([(ROWS[2:], [-1])], "no row -1"),
        ([([2, 2, 3], [0])], "names a row twice"),
        ([(ROWS > 3, ROWS <= 3)], "flatnonzero"),
        ([0, 1, 2], r"\(train, test\) pairs"),
        (iter([]), "no split"),
    ],
)
def test_splits_that_cannot_be_honoured_are_refused(neighbours, message):
    with pytest.raises(sg.InputError, match=message):
        train(neighbours)


def test_a_checkpoint_knows_which_absent_rows_are_scored(tmp_path):
    train([(ROWS[:12], ROWS[12:18])], checkpoint_folder=tmp_path)
    with pytest.raises(sg.InputError, match="the neighbours differ"):
        train([(ROWS[:12], ROWS[18:])], checkpoint_folder=tmp_path)


def test_duplicates_are_reported_only_where_a_copy_is_trained_on():
    twice = {"X": np.repeat(X, 2, axis=0), "y": np.repeat(Y, 2)}
    for parting in (sg.LeaveOneOut(), splitters.PredefinedSplit(np.arange(48) % 2)):
        with pytest.warns(sg.DuplicateRowsWarning, match="48 held-out") as caught:
            train(parting, **twice)
        assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        for together in (sg.KFold(3), splitters.KFold(3), [(np.arange(2, 48), [0])]):
            train(together, **twice)
