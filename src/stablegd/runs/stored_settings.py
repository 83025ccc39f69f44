"""A run's folds, algorithm and loss as JSON and arrays, and back. Every key is spelt out."""

from dataclasses import replace
from typing import Any

import numpy as np

from stablegd.base.archive import Arrays, Document, require_fit
from stablegd.base.arrays import Floats, frozen
from stablegd.base.errors import DataWarning
from stablegd.base.rows import is_lazy
from stablegd.heldout.folds import Folds, members
from stablegd.heldout.schemes import KFold, LeaveGroupOut, LeaveOneOut, ReplaceOne, Scheme
from stablegd.heldout.splitting import k_folds, listed_folds, stored_k_folds
from stablegd.models.losses import LogCosh, Logistic, Loss, PseudoHuber, Softmax, Squared
from stablegd.optim.algorithm import Algorithm, DefaultStep
from stablegd.optim.optimizers import GradientDescent
from stablegd.training.recipe import Missing

_LOSSES: dict[str, Any] = {"squared": Squared, "logistic": Logistic, "softmax": Softmax}
_LOSSES |= {"pseudo_huber": PseudoHuber, "log_cosh": LogCosh}
# Each scheme's class, and the file's keys for its arrays and its settings, which are its arguments
_SCHEMES: dict[str, tuple[type, tuple[str, ...], tuple[str, ...]]] = {
    "k_fold": (KFold, ("groups", "stratify"), ("folds", "seed")),
    "leave_one_out": (LeaveOneOut, ("rows",), ()),
    "leave_group_out": (LeaveGroupOut, ("groups",), ()),
    "replace_one": (ReplaceOne, ("X", "y", "rows"), ()),
}
_FOLD_SETTINGS = "name", "grouped", "shuffled", "blind", "known"
_ALGORITHM_SETTINGS = "batch_size", "clip_norm", "seed"
_OPTIMIZER = Missing("its optimiser's code (build the Algorithm again, and call train)")


def store_neighbours(scheme: object, folds: Folds, rows: bool) -> tuple[Document, Arrays]:
    """Return the folds themselves, and the scheme that made them if there is one."""
    document: Document = {"kind": "splits", "notices": [str(text) for text in folds.notices]}
    document |= {key: getattr(folds, key) for key in _FOLD_SETTINGS}
    arrays = {"units": folds.units}
    for key, lists in (("tests", folds.tests), ("unused", folds.unused)):
        document[key] = [len(rows) for rows in lists]
        arrays[key] = np.concatenate([folds.units[:0], *lists])
    for kind, (known, keys, settings) in _SCHEMES.items():
        own = {key: value for key in keys if (value := getattr(scheme, key, None)) is not None}
        if type(scheme) is known and not any(map(is_lazy, own.values())):
            document |= {"kind": kind} | {key: getattr(scheme, key) for key in settings}
            if not rows or isinstance(own.get("X"), Missing):
                own.pop("X", None)
            arrays |= own
    return document, {f"neighbours/{key}": array for key, array in arrays.items()}


def restore_neighbours(
    document: Document, arrays: Arrays, sizes: list[int] | None
) -> tuple[Scheme | Folds, Folds]:
    scheme, n = None, len(arrays["targets"])
    if document["kind"] != "splits":
        kind, keys, settings = _SCHEMES[document["kind"]]
        given: dict[str, Any] = {key: arrays.get(f"neighbours/{key}") for key in keys}
        if kind is ReplaceOne and given["X"] is None:
            scheme = kind(**given | {"X": given["y"]})
            object.__setattr__(scheme, "X", Missing("ReplaceOne's inputs (save with rows=True)"))
        else:
            scheme = kind(**given, **{key: document[key] for key in settings})
        if "tests" not in document:
            return scheme, _folds_of_format_1(scheme, arrays, sizes)
    tests, unused = (
        tuple(np.split(arrays[f"neighbours/{key}"], np.cumsum(document[key]))[:-1])
        for key in ("tests", "unused")
    )
    # Format 1 has only "blind".
    said = {"name": f"{len(tests):,} given splits", "shuffled": False}
    said |= {key: document[key] for key in _FOLD_SETTINGS if key in document}
    notices = tuple(map(DataWarning, document.get("notices", ())))
    units = arrays.get("neighbours/units", np.arange(n))
    sound = np.isin(np.concatenate([units, *tests, *unused]), np.arange(n)).all()
    require_fit(sound and len(units) == n and len(unused) in (0, len(tests)), "the folds")
    folds = Folds(tests, units, unused=unused, notices=notices, **said)  # type: ignore[arg-type]
    return scheme or folds, folds


def _folds_of_format_1(scheme: Scheme, arrays: Arrays, sizes: list[int] | None) -> Folds:
    """Format 1 holds only the scheme, and sometimes the folds' sizes."""
    n = len(targets := arrays["targets"])
    if not isinstance(scheme, KFold):
        return listed_folds(scheme, n)
    if "inputs" in arrays:
        return stored_k_folds(scheme, arrays["inputs"], targets)
    # The folds depended on a Dataset's rows, which are gone.
    folds = replace(k_folds(scheme, np.arange(n)), known=False)
    return replace(folds, tests=members(np.repeat(range(len(sizes)), sizes))) if sizes else folds


def store_algorithm(algorithm: Algorithm) -> Document:
    """Return all but any code."""
    rule = algorithm.optimizer
    optimizer: Document = {"kind": "code"}
    if type(rule) is GradientDescent:
        optimizer.update(kind="descent", momentum=rule.momentum, weight_decay=rule.weight_decay)
    return {
        "optimizer": optimizer,
        **{key: getattr(algorithm, key) for key in _ALGORITHM_SETTINGS},
        "constant_step": isinstance(algorithm.step_size, float | int),
        "default_step": isinstance(algorithm.step_size, DefaultStep),
    }


def restore_algorithm(document: Document, sizes: Floats, automatic: bool) -> Algorithm:
    """Undo `store_algorithm`. A schedule is known only as far as the run went."""
    rule, shared = document["optimizer"], [document[key] for key in _ALGORITHM_SETTINGS]
    if rule["kind"] != "descent":
        return Algorithm(_OPTIMIZER, None, *shared)
    constant = len(sizes) and sizes[0] > 0 and document.get("constant_step", not np.ptp(sizes))
    kind = DefaultStep if document.get("default_step") else float
    step_size = "auto" if automatic else kind(sizes[0]) if constant else frozen(sizes)
    descent = GradientDescent(rule["momentum"], rule["weight_decay"])
    return Algorithm(descent, None, *shared, step_size=step_size)


def store_loss(loss: Loss) -> Document:
    """Return a built-in loss's kind and scale. Any other is "custom"."""
    kind = next((name for name, known in _LOSSES.items() if type(loss) is known), "custom")
    return {"kind": kind, "scale": None if kind == "custom" else vars(loss).get("scale")}


def restore_loss(document: Document) -> Any:
    if document["kind"] == "custom":
        return Missing("its loss function (pass loss= to load_run)")
    return _LOSSES[document["kind"]](*filter(None, [document["scale"]]))
