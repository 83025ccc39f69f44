"""Save a Run as one file, and load it without running any code from it.

Every key is spelt out here, so that renaming a field cannot change the format.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any, NoReturn, get_args

import numpy as np
from numpy.typing import NDArray

from stablegd.apps.run import stored_models
from stablegd.apps.run.stored_models import AbsentModel, buffers_of
from stablegd.apps.run.suspects import loss_readings
from stablegd.apps.run.tables import known_controls
from stablegd.apps.run.words import described
from stablegd.base.archive import Archive, Arrays, Document, ReadArray, require_fit, write_file
from stablegd.base.arrays import Floats, frozen
from stablegd.base.errors import InputError
from stablegd.base.rows import LazyRow, is_lazy
from stablegd.models.examples import read_examples, read_inputs
from stablegd.models.losses import LogCosh, Logistic, Loss, LossLike, PseudoHuber, Softmax, Squared
from stablegd.optim.algorithm import Algorithm
from stablegd.optim.optimizers import GradientDescent, Optimizer
from stablegd.stability.controls import Controls
from stablegd.training.neighbours import (
    KFold,
    LeaveGroupOut,
    LeaveOneOut,
    Neighbours,
    ReplaceOne,
    Splits,
    absent_rows,
)
from stablegd.training.run import Loaded, Run, StopReason, beyond_plain_descent

RUN_FILE = Archive(
    "run", 1, "Run.save", "train again", "Give train a Dataset, whose rows are not saved."
)
_PROBED_ROWS = 8

# Keys of the file, each with the field that holds its value. Only the right side may change.
_SETTINGS = {"automatic_steps": "automatic_steps", "weight_decay": "weight_decay", "dtype": "dtype"}
_SETTINGS |= {"stop_reason": "stop_reason", "best_step": "best_step"}
_SETTINGS |= {"evaluate_every": "evaluate_every"}
# Likewise for arrays, by what they have one entry for
_ARRAYS = {
    "row": {"targets": "y", "row_weights": "sample_weight"},
    "step": {"step_sizes": "step_sizes", "momenta": "momenta", "step_lengths": "step_lengths"},
    "held-out row": {
        "held_out_rows": "held_out_rows",
        "held_out_predictions": "held_out_predictions",
    },
    "evaluation": {
        "train_risk": "train_risk",
        "held_out_risk": "held_out_risk",
        "gap": "gap",
        "test_risk": "test_risk",
        "largest_slope": "largest_slope",
        "fold_mistakes": "_fold_mistakes",
    },
    "checkpoint": {
        "checkpoints": "checkpoints",
        "squared_distance": "mean_squared_distance",
        "squared_spectral_distance": "mean_squared_spectral_distance",
        "squared_output_distance": "mean_squared_output_distance",
        "pairwise_squared_distance": "pairwise_squared_distance",
        "pairwise_squared_spectral_distance": "pairwise_squared_spectral_distance",
    },
}
_CONTROLS = {"controls/rounding": "rounding", "controls/seed": "seed"}
_CONTROLS |= {"controls/neighbour_outputs": "neighbour_outputs"}
_LOSSES = {"squared": Squared, "logistic": Logistic, "softmax": Softmax}
_ROBUST_LOSSES = {"pseudo_huber": PseudoHuber, "log_cosh": LogCosh}
# Each scheme's class, and the file's keys for its arrays and its settings, which are its arguments
_SCHEMES: dict[str, tuple[type, tuple[str, ...], tuple[str, ...]]] = {
    "k_fold": (KFold, ("groups", "stratify"), ("folds", "seed")),
    "leave_one_out": (LeaveOneOut, ("rows",), ()),
    "leave_group_out": (LeaveGroupOut, ("groups",), ()),
    "replace_one": (ReplaceOne, ("X", "y", "rows"), ()),
}


def save_run(run: Run[Any], path: str | os.PathLike[str], overwrite: bool) -> None:
    """Do `Run.save`."""
    # A loaded run passes on what it read, so that nothing is lost with what it could not restore.
    loaded = run._loaded
    document, arrays = _store(run) if loaded is None else (loaded.document, dict(loaded.arrays))
    if controls := known_controls(run):
        arrays |= _present({key: getattr(controls, name) for key, name in _CONTROLS.items()})
    write_file(
        path, RUN_FILE.pack(document | {"arrays": list(arrays)}, arrays), overwrite=overwrite
    )


def load_run(
    path: str | os.PathLike[str], model: object = None, *, loss: LossLike | None = None
) -> Run[Any]:
    """Return the Run that `Run.save` wrote. No code from the file is run.

    Its tables, plot, suspects and report need nothing but the file. Built-in models and losses come
    back whole. A loaded run cannot resume, and a PyTorch optimiser and a Dataset are not restored.

    Args:
        path: The run file.
        model: The module, or a model of your own class, built as it was for training. Without it
            the run's models cannot predict. It is checked against the file, and is not changed.
            All weights and buffers come from the file.
        loss: Your own loss function, if the run had one. Only curvature and theory need it.

    Raises:
        InputError: The file is missing, damaged, of another kind, or from a newer version; or the
            model or the loss is not the run's.
    """
    run = RUN_FILE.read(path, _restore)
    assert run._loaded is not None
    document, arrays = run._loaded.document, run._loaded.arrays
    if model is not None:
        weights, probe = run.start.parameters, arrays["probe/inputs"]
        start = stored_models.adopt(document["model"], arrays.__getitem__, model, weights)
        models = _models(read_inputs(start, probe)[0], document, arrays)
        if not _agree(models["model"].predict(probe), arrays["probe/outputs"], run.dtype):
            raise stored_models.mismatch("it predicts otherwise from the same weights")
        run = _amended(run, **models)
    if loss is not None:
        examples = read_examples(run.start, arrays["probe/inputs"], arrays["probe/targets"], loss)
        outputs = arrays["probe/outputs"].reshape(len(examples.targets), -1)
        if not _agree(
            examples.loss.value(outputs, examples.targets), arrays["probe/losses"], run.dtype
        ):
            raise InputError(
                f"loss gives other values than the run's, which was {described(run)['loss']}. Pass "
                "the loss that it was trained with."
            )
        run = _amended(run, loss=examples.loss)
    return run


def _store(run: Run[Any]) -> tuple[Document, Arrays]:
    """Split a run into what JSON can hold and what .npy can."""
    (model, arrays), (neighbours, scheme_arrays) = (
        stored_models.store_start(run.start),
        _store_neighbours(run),
    )
    in_units, losses = loss_readings(run)
    arrays |= scheme_arrays | _probe(run) | {"held_out_losses": losses}
    arrays |= _present(
        {k: getattr(run, name) for keys in _ARRAYS.values() for k, name in keys.items()}
    )
    if not is_lazy(run.X):
        arrays["inputs"] = run.X
    kept = {f"checkpoint-{at}": m for at, m in enumerate(run.checkpoint_models)}
    kept |= {f"neighbour-{at}": m for at, m in enumerate(run.best_neighbours or ())}
    kept |= {"start": run.start} | ({} if run.best_model is None else {"best": run.best_model})
    for name, each in kept.items():
        # A module's weights are exact in its own precision, at half the size.
        arrays[f"{name}/weights"] = each.parameters.astype(getattr(each, "precision", np.float64))
        arrays |= {f"{name}/buffer-{at}": b for at, b in enumerate(buffers_of(each).values())}
    loss_names = {kind: name for name, kind in (_LOSSES | _ROBUST_LOSSES).items()}
    loss_name = loss_names.get(type(run.loss), "custom")
    document = {
        "described": described(run),
        "settings": {key: getattr(run, name) for key, name in _SETTINGS.items()},
        "planned_steps": run._planned_steps,
        "fold_sizes": None if run._fold_sizes is None else run._fold_sizes.tolist(),
        "algorithm": _store_algorithm(run.algorithm),
        "beyond_plain_descent": beyond_plain_descent(run),
        "loss": {
            "kind": loss_name,
            "scale": vars(run.loss)["scale"] if loss_name in _ROBUST_LOSSES else None,
            "in_target_units": in_units,
        },
        "neighbours": neighbours,
        "model": model,
        "buffers": {name: list(buffers_of(each)) for name, each in kept.items()},
    }
    return document, arrays


def _restore(document: Document, read: ReadArray) -> Run[Any]:
    """Undo `_store`. Parts that do not fit together raise an error of any usual kind."""
    arrays = {name: read(name) for name in document["arrays"]}
    for array in arrays.values():
        array.flags.writeable = False
    fields = {name: document["settings"][key] for key, name in _SETTINGS.items()}
    fields |= {name: arrays.get(key) for keys in _ARRAYS.values() for key, name in keys.items()}
    weights = arrays["start/weights"].astype(np.float64)
    start = stored_models.restore_start(document["model"], arrays.__getitem__, weights)
    n, loss, extra = len(arrays["targets"]), document["loss"], document["beyond_plain_descent"]
    run: Run[Any] = Run(
        X=arrays["inputs"] if "inputs" in arrays else np.full(n, LazyRow("0", None), object),
        loss=_restore_loss(loss["kind"], loss["scale"]),
        neighbours=_restore_neighbours(document["neighbours"], arrays, n),
        algorithm=_restore_algorithm(
            document["algorithm"], arrays["step_sizes"], fields["automatic_steps"]
        ),
        _loaded=Loaded(
            {
                key: str(document["described"][key])
                for key in ("model", "loss", "algorithm", "neighbours")
            },
            None if extra is None else str(extra),
            bool(loss["in_target_units"]),
            arrays["held_out_losses"],
            document,
            arrays,
        ),
        _planned_steps=document.get("planned_steps"),
        _fold_sizes=np.array(sizes, np.intp) if (sizes := document.get("fold_sizes")) else None,
        **fields,
        **_models(start, document, arrays),
    )
    _require_consistent(run, arrays)
    if "controls/rounding" in arrays:
        found: dict[str, Any] = {name: arrays.get(key) for key, name in _CONTROLS.items()}
        run._memo["controls"] = Controls(**found)
    return _amended(run)


def _amended(run: Run[Any], **parts: Any) -> Run[Any]:
    """Return the loaded run with some parts restored, and a note of what it still lacks."""
    changed, loaded = replace(run, **parts), run._loaded
    assert loaded is not None
    lacking = {
        "its model's code (pass model= to load_run)": isinstance(changed.start, AbsentModel),
        "its loss function (pass loss= to load_run)": isinstance(changed.loss, _AbsentLoss),
        "its Dataset (train again)": is_lazy(changed.X),
    }
    missing = tuple(part for part, lacks in lacking.items() if lacks)
    # A module is checked only as it predicts, and might train with other noise.
    repeatable = (
        not missing
        and loaded.document["model"]["kind"] in stored_models.BUILT_IN
        and type(getattr(changed.algorithm, "optimizer", None)) is GradientDescent
    )
    changed = replace(changed, _loaded=replace(loaded, missing=missing, repeatable=repeatable))
    changed._memo.update(run._memo)
    return changed


def _require_consistent(run: Run[Any], arrays: Arrays) -> None:
    require_fit(run.stop_reason in get_args(StopReason), "stop_reason")
    require_fit(run.dtype in ("float32", "float64"), "dtype")
    require_fit(type(run.evaluate_every) is int and run.evaluate_every > 0, "evaluate_every")
    held = len(arrays["held_out_losses"])
    lengths = {"row": len(run.X), "step": run.steps, "held-out row": held}
    lengths |= {"evaluation": len(run.evaluated_steps), "checkpoint": len(run.checkpoint_models)}
    needed = {"train_risk", "largest_slope", "step_lengths", "checkpoints"}
    needed |= {f"probe/{key}" for key in ("inputs", "targets", "outputs", "losses")}
    if run.neighbours is not None:
        needed |= {"held_out_rows", "held_out_predictions", "held_out_risk", "gap", "best/weights"}
        require_fit(run.best_step in run.evaluated_steps, "best_step")
        require_fit(
            np.isin(arrays["held_out_rows"], np.arange(len(run.X))).all(), "held_out_rows.npy"
        )
        require_fit(
            arrays["held_out_predictions"].size == held * run.start.n_outputs,
            "held_out_predictions.npy",
        )
    require_fit(needed <= arrays.keys(), "the list of arrays")
    require_fit(run.checkpoints[-1] == run.steps, "checkpoints.npy")
    for each, keys in _ARRAYS.items():
        for key in keys.keys() & arrays.keys():
            array = arrays[key]
            require_fit(len(array) == lengths[each] and array.dtype.kind in "fiub", f"{key}.npy")
    for key in _CONTROLS.keys() & arrays.keys():
        require_fit(arrays[key].shape[-1] == lengths["checkpoint"], f"{key}.npy")


def _models(start: Any, document: Document, arrays: Arrays) -> dict[str, Any]:
    """Return the fields of a Run that hold models."""
    names = document["buffers"]

    def model(name: str) -> Any:
        found = start.with_parameters(arrays[f"{name}/weights"])
        buffers = {key: arrays[f"{name}/buffer-{at}"] for at, key in enumerate(names[name])}
        return found.with_buffers(buffers) if buffers else found

    def numbered(prefix: str) -> tuple[Any, ...]:
        count = sum(name.startswith(prefix) for name in names)
        return tuple(model(f"{prefix}{at}") for at in range(count))

    checkpoints = numbered("checkpoint-")
    return {
        "start": model("start"),
        "model": checkpoints[-1],
        "checkpoint_models": checkpoints,
        "best_model": model("best") if "best" in names else None,
        "best_neighbours": numbered("neighbour-") or None,
    }


def _probe(run: Run[Any]) -> Arrays:
    """Return a few rows with their outputs and losses, to check a user's code against."""
    rows = slice(None, None, -(-len(run.X) // _PROBED_ROWS))
    inputs, targets = run.X[rows], run.y[rows]
    if is_lazy(inputs):
        from stablegd.backends.pytorch.datasets import load

        inputs = load(inputs)[0]
    outputs = run.model.predict(inputs)
    losses = run.loss.value(outputs.reshape(len(inputs), -1), targets.reshape(len(inputs), -1))
    found = {"inputs": inputs, "targets": targets, "outputs": outputs, "losses": losses}
    return {f"probe/{key}": array for key, array in found.items()}


def _agree(found: Floats, stored: Floats, dtype: str) -> bool:
    """Allow for another machine's rounding."""
    slack = (1e-3 if dtype == "float32" else 1e-8) * np.abs(stored).max()
    return found.shape == stored.shape and bool(np.allclose(found, stored, 0, slack))


def _store_neighbours(run: Run[Any]) -> tuple[Document | None, Arrays]:
    if (scheme := run.neighbours) is None:
        return None, {}
    for kind, (known, keys, settings) in _SCHEMES.items():
        arrays = _present({f"neighbours/{key}": getattr(scheme, key, None) for key in keys})
        if type(scheme) is known and not any(map(is_lazy, arrays.values())):
            return {"kind": kind} | {key: getattr(scheme, key) for key in settings}, arrays
    tests = scheme.left_out(run.X, run.y.reshape(len(run.X), -1))
    unused = [np.setdiff1d(*rows) for rows in zip(absent_rows(scheme, tests), tests, strict=True)]
    sizes = {"tests": [len(rows) for rows in tests], "unused": [len(rows) for rows in unused]}
    arrays = {
        "neighbours/tests": np.concatenate(tests),
        "neighbours/unused": np.concatenate(unused),
    }
    return {"kind": "splits", "blind": getattr(scheme, "blind", False)} | sizes, arrays


def _restore_neighbours(document: Document | None, arrays: Arrays, n: int) -> Neighbours | None:
    if document is None:
        return None
    if document["kind"] == "splits":
        tests, unused = (
            tuple(np.split(arrays[f"neighbours/{key}"], np.cumsum(document[key])[:-1]))
            for key in ("tests", "unused")
        )
        return Splits(n, tests, unused, document.get("blind", False))
    kind, keys, settings = _SCHEMES[document["kind"]]
    given = {key: arrays.get(f"neighbours/{key}") for key in keys}
    scheme: Neighbours = kind(**given, **{key: document[key] for key in settings})
    return scheme


def _store_algorithm(algorithm: Algorithm | None) -> Document | None:
    if algorithm is None:
        return None
    rule = algorithm.optimizer
    optimizer: Document = {"kind": "pytorch", "scheduled": algorithm.scheduler is not None}
    if type(rule) is GradientDescent:
        optimizer = {
            "kind": "descent",
            "momentum": rule.momentum,
            "weight_decay": rule.weight_decay,
        }
    elif not algorithm.uses_torch:
        optimizer = {"kind": "custom", "name": str(rule)}
    shared = {"batch_size": algorithm.batch_size, "clip_norm": algorithm.clip_norm}
    return {"optimizer": optimizer, **shared, "seed": algorithm.seed}


def _restore_algorithm(
    document: Document | None, sizes: Floats, automatic: bool
) -> Algorithm | None:
    if document is None:
        return None
    rule, shared = (
        document["optimizer"],
        [document[key] for key in ("batch_size", "clip_norm", "seed")],
    )
    if rule["kind"] == "pytorch":
        return Algorithm(
            _absent_optimizer, _absent_optimizer if rule["scheduled"] else None, *shared
        )
    optimizer: Optimizer = (
        GradientDescent(rule["momentum"], rule["weight_decay"])
        if rule["kind"] == "descent"
        else _AbsentOptimizer(rule["name"])
    )
    constant = len(sizes) and (sizes == sizes[0]).all() and sizes[0] > 0
    step_size = "auto" if automatic else float(sizes[0]) if constant else frozen(sizes)
    return Algorithm(optimizer, None, *shared, step_size=step_size)


def _restore_loss(kind: str, scale: float) -> Loss:
    if kind in _ROBUST_LOSSES:
        return _ROBUST_LOSSES[kind](scale)
    return _AbsentLoss() if kind == "custom" else _LOSSES[kind]()  # type: ignore[abstract]


def _absent_optimizer(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "A run file describes its optimiser and scheduler, but holds no code. To train, build the "
        "Algorithm again."
    )


@dataclass(frozen=True)
class _AbsentOptimizer(Optimizer):
    name: str
    update = _absent_optimizer

    def __str__(self) -> str:
        return self.name


def _absent_loss(*_: Any, **__: Any) -> NoReturn:
    raise InputError("A run file holds no code, so it lacks this loss. Pass loss= to load_run.")


class _AbsentLoss(Loss):
    name, convex = "custom", False
    value = first = second_product = targets = _absent_loss
    suprema = np.inf, np.inf, np.inf


def _present(arrays: dict[str, NDArray[Any] | None]) -> Arrays:
    return {key: array for key, array in arrays.items() if array is not None}
