"""scikit-learn's own checks of the estimator contract. None is expected to fail."""

import pytest
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import stablegd as sg

SMALL = {
    "width": 16,
    "activation": "tanh",
    "weight_decay": 0.0,
    "max_steps": 20,
    "neighbours": 3,
    "n_jobs": 1,
}
ESTIMATORS = [
    kind(**SMALL | {"activation": activation})
    for kind in (sg.StableRegressor, sg.StableClassifier)
    for activation in ("tanh", "auto")
]

# The checks' tables are tiny, so the estimators have much to say about them.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@parametrize_with_checks(ESTIMATORS)
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)
def test_column_names_are_checked(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)
