"""Which rows each scheme leaves out."""

import numpy as np
from folding import left_out
from hypothesis import assume, given, settings, strategies as st

import stablegd as sg


def fold_numbers(scheme, values):
    column = np.array(values, dtype=float)[:, None]
    folds = left_out(scheme, column, np.zeros_like(column))
    assert sorted(np.concatenate(folds)) == list(range(len(values)))
    numbers = np.empty(len(values), int)
    for number, rows in enumerate(folds):
        numbers[rows] = number
    return numbers


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 15), min_size=5, max_size=40), st.integers(2, 5), st.integers(0, 9))
def test_folds_are_balanced_and_keep_twins_together(values, folds, seed):
    assume(len(set(values)) >= folds)
    numbers = fold_numbers(sg.KFold(folds, seed), values)
    sizes = np.bincount(numbers)
    assert len(set(zip(values, numbers, strict=True))) == len(set(values))
    assert len(sizes) == folds
    assert sizes.min() > 0
    assert sizes.max() - sizes.min() <= np.bincount(values).max()


def test_the_seed_decides_the_folds():
    first, again, other = (fold_numbers(sg.KFold(4, seed), range(40)) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_zeros_of_either_sign_are_twins():
    numbers = fold_numbers(sg.KFold(2), [0.0, 1.0, -0.0, 1.0])
    assert numbers[0] == numbers[2] != numbers[1]


def test_a_twin_joins_two_groups_into_one_fold():
    numbers = fold_numbers(sg.KFold(3, groups=list("aabbccdd")), [0, 1, 1, 2, 3, 4, 5, 6])
    assert numbers.tolist() in ([0, 0, 0, 0, 1, 1, 2, 2], [0, 0, 0, 0, 2, 2, 1, 1])


def test_group_labels_may_be_of_any_kind():
    scheme = sg.LeaveGroupOut(["None", 1, "1", "None", 2.5, 1])
    assert fold_numbers(scheme, range(6)).tolist() == [0, 1, 2, 0, 3, 1]


def test_replacements_take_the_first_rows_by_default():
    found = left_out(sg.ReplaceOne([[5.0], [6.0]], [0, 0]), np.ones((4, 1)), np.ones((4, 1)))
    assert [rows.tolist() for rows in found] == [[0], [1]]
