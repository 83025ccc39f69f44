"""The models that the estimators are measured against, each set up for one thread."""

import importlib
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import (
    ColumnTransformer,
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

PEERS = ("catboost", "realmlp", "linear", "kernel")


def peer(name: str, X: pd.DataFrame, classes: bool, seed: int) -> BaseEstimator:
    """Return an unfitted peer that takes the table as it is. Imports are over when it returns."""
    task = "Classifier" if classes else "Regressor"
    if name == "catboost":
        model = getattr(importlib.import_module("catboost"), f"CatBoost{task}")(
            cat_features=_text_columns(X),
            thread_count=1,
            allow_writing_files=False,
            verbose=False,
            random_seed=seed,
        )
        return _Prepared(model, fill_numbers=False)
    if name == "realmlp":
        kind = getattr(importlib.import_module("pytabkit"), f"RealMLP_TD_{task}")
        return _Prepared(kind(device="cpu", n_threads=1, random_state=seed), fill_numbers=True)
    gammas = np.logspace(-3, 1, 9) / X.shape[1]
    if classes:
        return make_pipeline(standardiser(), _classifiers(gammas)[name])
    regressor = TransformedTargetRegressor(_regressors(gammas)[name], transformer=StandardScaler())
    return make_pipeline(standardiser(), regressor)


def standardiser() -> ColumnTransformer:
    """Fill and standardise the numbers, and one-hot encode the rest."""
    return make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )


class _Prepared(BaseEstimator):
    """Give a model its texts as categories, one of them for missing cells."""

    def __init__(self, model: Any, fill_numbers: bool) -> None:
        self.model = model
        self.fill_numbers = fill_numbers

    def fit(self, X: pd.DataFrame, y: pd.Series) -> Self:
        self.texts_, self.medians_ = _text_columns(X), X.median(numeric_only=True)
        self.model.fit(self._prepare(X), y.to_numpy())
        return self

    @property
    def classes_(self) -> np.ndarray:
        return self.model.classes_

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        return self.model.predict(self._prepare(X))

    def predict_proba(self, X: pd.DataFrame) -> np.ndarray:
        return self.model.predict_proba(self._prepare(X))

    def _prepare(self, X: pd.DataFrame) -> pd.DataFrame:
        X = X.fillna(self.medians_) if self.fill_numbers else X.copy()
        for name in self.texts_:
            X[name] = X[name].astype(object).fillna("").astype(str).astype("category")
        return X


def _text_columns(X: pd.DataFrame) -> list[str]:
    return list(X.select_dtypes(exclude="number").columns)


def _regressors(gammas: np.ndarray) -> dict[str, BaseEstimator]:
    grid = {"gamma": gammas, "alpha": np.logspace(-6, 1, 8)}
    folds = KFold(5, shuffle=True, random_state=0)
    return {
        "linear": RidgeCV(np.logspace(-4, 4, 17)),
        "kernel": GridSearchCV(
            KernelRidge(kernel="rbf"), grid, scoring="neg_mean_squared_error", cv=folds
        ),
    }


def _classifiers(gammas: np.ndarray) -> dict[str, BaseEstimator]:
    grid = {"estimator__gamma": gammas[1:], "estimator__C": np.logspace(-1, 3, 5)}
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    machine = CalibratedClassifierCV(SVC(), cv=folds, ensemble=False)
    return {
        "linear": LogisticRegressionCV(cv=folds, scoring="neg_log_loss", max_iter=2000),
        "kernel": GridSearchCV(machine, grid, scoring="neg_log_loss", cv=folds),
    }
