"""scikit-learn's models for the benchmark on tables, each behind the same preprocessing."""

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

PEERS = ("MLP", "linear", "boosting", "kernel")


def peer(name: str, X: pd.DataFrame, classes: bool) -> BaseEstimator:
    """Return a peer that imputes, standardises and one-hot encodes, and then fits."""
    prepare = make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    gammas = np.logspace(-2, 1, 7) / X.shape[1]
    if classes:
        return make_pipeline(prepare, _classifiers(gammas)[name])
    regressor = TransformedTargetRegressor(_regressors(gammas)[name], transformer=StandardScaler())
    return make_pipeline(prepare, regressor)


def _regressors(gammas: np.ndarray) -> dict[str, BaseEstimator]:
    grid = {"gamma": gammas, "alpha": np.logspace(-6, 1, 8)}
    folds = KFold(5, shuffle=True, random_state=0)
    return {
        "MLP": MLPRegressor(max_iter=1000, random_state=0),
        "linear": RidgeCV(np.logspace(-4, 4, 17)),
        "boosting": HistGradientBoostingRegressor(random_state=0),
        "kernel": GridSearchCV(
            KernelRidge(kernel="rbf"), grid, scoring="neg_mean_squared_error", cv=folds
        ),
    }


def _classifiers(gammas: np.ndarray) -> dict[str, BaseEstimator]:
    grid = {"estimator__gamma": gammas, "estimator__C": np.logspace(-1, 3, 5)}
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    machine = CalibratedClassifierCV(SVC(), cv=folds, ensemble=False)
    return {
        "MLP": MLPClassifier(max_iter=1000, random_state=0),
        "linear": LogisticRegressionCV(cv=folds, scoring="neg_log_loss", max_iter=2000),
        "boosting": HistGradientBoostingClassifier(random_state=0),
        "kernel": GridSearchCV(machine, grid, scoring="neg_log_loss", cv=folds),
    }
