"""Save a run as one file, and load it without running any code from it.

Every key is spelt out here, so that renaming a field cannot change the format. Format 2 adds the
folds and the rules for stopping, and may hold a hash of the inputs in their place.
"""

import os
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from stablegd.backends.pytorch.entry import any_loss
from stablegd.base.archive import Archive, Arrays, Document, ReadArray, require_fit, write_file
from stablegd.base.arrays import Floats, frozen
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, as_rows, digest_of, is_lazy
from stablegd.heldout.schemes import ReplaceOne
from stablegd.heldout.target import Target
from stablegd.models.examples import read_examples, read_inputs
from stablegd.models.losses import LossLike
from stablegd.runs import stored_models, stored_settings
from stablegd.runs.stored_models import AbsentModel, buffers_of
from stablegd.stability.controls import Controls
from stablegd.training.facts import Facts
from stablegd.training.problem import Problem
from stablegd.training.recipe import Missing, Recipe
from stablegd.training.trajectory import History, StopReason, Trajectory, held_out_of, missing_parts

RUN_FILE = Archive("run", 2, "Run.save", "train again", "Save it without rows=True.")
_PROBED_ROWS, _SAMPLED_ROWS = 8, 64
_INPUTS = Missing("its inputs (pass X= to load_run, or save with rows=True)")
_DATASET = Missing("its Dataset (train again)")

# Keys of the file, each with the attribute that holds its value. Only the right side may change.
_HISTORY = {
    "step": {"step_sizes": "step_sizes", "step_lengths": "step_lengths"},
    "evaluation": {
        "train_risk": "train_risk",
        "test_risk": "test_risk",
        "largest_slope": "largest_slope",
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
_HELD_OUT = {
    "held-out row": {
        "held_out_predictions": "predictions",
        "held_out_losses": "losses",
        "held_out_tokens": "tokens",
    },
    "evaluation": {"held_out_risk": "risk", "gap": "gap", "fold_mistakes": "fold_mistakes"},
}
_DESCRIBED = "model", "loss", "algorithm", "neighbours"
_CONTROLS = {"controls/rounding": "rounding", "controls/seed": "seed"}
_CONTROLS |= {"controls/neighbour_outputs": "neighbour_outputs"}


def save_run(
    run: Trajectory[Any], path: str | os.PathLike[str], rows: bool, overwrite: bool
) -> None:
    recipe, problem = run.recipe, run.recipe.problem
    model, arrays = stored_models.store_start(run.start)
    found: dict[str, Any] = {"targets": run.y, "row_weights": run.sample_weight}
    if rows and isinstance(run.X, Missing) and run.X != _DATASET:
        raise InputError(
            f"This Run was loaded without {run.X.lack}, so rows=True cannot save them."
        )
    found["inputs"] = run.X if rows and not (isinstance(run.X, Missing) or is_lazy(run.X)) else None
    for part, tables in ((run.history, _HISTORY), (run.held_out, _HELD_OUT)):
        found |= {k: getattr(part, n, None) for keys in tables.values() for k, n in keys.items()}
    found |= {k: getattr(run.later.get("controls"), n, None) for k, n in _CONTROLS.items()}
    arrays = arrays | {key: array for key, array in found.items() if array is not None}
    arrays |= _probe(run, rows)
    neighbours = None
    if problem.folds is not None:
        neighbours, more = stored_settings.store_neighbours(run.neighbours, problem.folds, rows)
        arrays |= more
    kept = {f"checkpoint-{at}": m for at, m in enumerate(run.checkpoint_models)}
    kept |= {f"neighbour-{at}": m for at, m in enumerate(run.best_neighbours or ())}
    kept |= {"start": run.start} | ({} if run.best_model is None else {"best": run.best_model})
    if run.held_out is not None and run.held_out.first_model is not None:
        kept["first"] = run.held_out.first_model
    for name, each in kept.items():
        # A module's weights are exact in its own precision, at half the size.
        precision = run.dtype if model["kind"] == "module" else np.float64
        arrays[f"{name}/weights"] = each.parameters.astype(precision)
        arrays |= {f"{name}/buffer-{at}": b for at, b in enumerate(buffers_of(each).values())}
    target = problem.target
    direct = target is not None and (target.link == "direct" or target.scale is not None)
    document = {
        "described": run.facts.described,
        "settings": {
            "automatic_steps": run.automatic_steps,
            "dtype": run.dtype,
            "stop_reason": run.stop_reason,
            "best_step": run.best_step,
            "evaluate_every": run.evaluate_every,
            "patience": recipe.patience,
            "stop_exponent": recipe.stop_exponent,
            "checkpoints": None if recipe.checkpoints is None else sorted(recipe.checkpoints),
        },
        "planned_steps": recipe.steps,
        "algorithm": stored_settings.store_algorithm(run.algorithm),
        "beyond_plain_descent": run.facts.beyond_plain_descent,
        "loss": stored_settings.store_loss(run.loss) | {"in_target_units": direct},
        "neighbours": neighbours,
        "model": model,
        "buffers": {name: list(buffers_of(each)) for name, each in kept.items()},
        "arrays": list(arrays),
        "synthetic_probe": bool(run.later.get("synthetic", True)) or not rows,
        "inputs": run.later.get("inputs") if isinstance(run.X, Missing) else digest_of(run.X),
    }
    write_file(path, RUN_FILE.pack(document, arrays), overwrite=overwrite)


def read_run(
    path: str | os.PathLike[str], model: object, loss: LossLike | None, X: object
) -> Trajectory[Any]:
    """Do `load_run`. The file is checked by itself first, and then the user's code against it."""
    run, document, arrays = RUN_FILE.read(path, _checked)
    start, function, inputs = run.start, run.loss, arrays["probe/inputs"]
    if model is not None:
        start = stored_models.adopt(document["model"], arrays, model, start.parameters)
        start = read_inputs(start, inputs)[0]
        last = _models(start, document, arrays, "checkpoint-")[-1]
        if not _agree(last.predict(inputs), arrays["probe/outputs"], run.dtype):
            raise stored_models.mismatch("it predicts otherwise from the same weights")
        if getattr(start, "training_effects", ()) and not run.facts.beyond_plain_descent:
            raise stored_models.mismatch(f"it trains with {start.training_effects[0]}")
    if loss is not None:
        y = arrays["probe/targets"]
        _, function, _, targets = read_examples(start, inputs, y, any_loss(loss))
        losses = function.value(arrays["probe/outputs"].reshape(len(targets), -1), targets)
        if not _agree(losses, arrays["probe/losses"], run.dtype):
            raise InputError(
                f"loss gives other values than the run's, which was {run.facts.described['loss']}. "
                "Pass the loss that it was trained with."
            )
    if X is not None:
        arrays = arrays | {"inputs": _own_inputs(run, start, X)}
    return _assemble(document, arrays, start, function)


def _own_inputs(run: Trajectory[Any], start: Any, X: object) -> Packed:
    """Read X as `train` did, and refuse any but the run's own rows."""
    expected = run.later["inputs"] if isinstance(run.X, Missing) else digest_of(run.X)
    if expected is None:
        raise InputError("This file is of format 1, and cannot check a Dataset. Leave X out.")
    absent = isinstance(start, AbsentModel)
    inputs = as_rows(X, "X") if absent else read_inputs(start, X)[1]
    if digest_of(inputs) != expected:
        raise InputError(
            f"X is not what this run was trained on. Pass the same {len(run.y):,} rows, in the "
            f"same order, precision and scaling{', and pass model= too' * absent}."
        )
    return frozen(inputs)


def _checked(document: Document, read: ReadArray) -> tuple[Trajectory[Any], Document, Arrays]:
    """Parts that do not fit together raise an error of any usual kind."""
    arrays = {name: read(name) for name in document["arrays"]}
    for array in arrays.values():
        array.flags.writeable = False
    settings, weights = document["settings"], arrays["start/weights"].astype(np.float64)
    require_fit(settings["stop_reason"] in get_args(StopReason), "stop_reason")
    require_fit(settings["dtype"] in ("float32", "float64"), "dtype")
    require_fit(type(every := settings["evaluate_every"]) is int and every > 0, "evaluate_every")
    needed = {"train_risk", "largest_slope", "step_lengths", "checkpoints"}
    needed |= {f"probe/{key}" for key in ("inputs", "targets", "outputs", "losses")}
    needed |= {"held_out_risk", "gap", "best/weights"} if document["neighbours"] else set()
    require_fit(needed <= arrays.keys(), "the list of arrays")
    start = stored_models.restore_start(document["model"], arrays, weights)
    run = _assemble(document, arrays, start, stored_settings.restore_loss(document["loss"]))

    require_fit(run.checkpoints[-1] == run.steps, "checkpoints.npy")
    lengths = {"step": run.steps, "evaluation": len(run.evaluated_steps)}
    lengths["checkpoint"] = len(run.checkpoint_models)
    sizes = {key: lengths[each] for each, keys in _HISTORY.items() for key in keys}
    if (held := run.held_out) is not None:
        require_fit(held.best_step in run.evaluated_steps, "best_step")
        require_fit(held.outputs.shape[1] in (1, start.n_outputs), "held_out_predictions.npy")
        lengths["held-out row"] = len(held.rows)
        sizes |= {key: lengths[each] for each, keys in _HELD_OUT.items() for key in keys}
    for key, size in (sizes | {"inputs": len(run.y), "row_weights": len(run.y)}).items():
        require_fit(key not in arrays or len(arrays[key]) == size, f"{key}.npy")
    for key in _CONTROLS.keys() & arrays.keys():
        require_fit(arrays[key].shape[-1] == lengths["checkpoint"], f"{key}.npy")
    return run, document, arrays


def _assemble(document: Document, arrays: Arrays, start: Any, loss: Any) -> Trajectory[Any]:
    """Undo `save_run`, with a start and a loss that may lack their code."""

    def fields(tables: dict[str, dict[str, str]]) -> dict[str, Any]:
        return {name: arrays.get(key) for keys in tables.values() for key, name in keys.items()}

    settings = document["settings"]
    history = History(
        stop_reason=settings["stop_reason"],
        checkpoint_models=_models(start, document, arrays, "checkpoint-"),
        best_neighbours=_models(start, document, arrays, "neighbour-") or None,
        **fields(_HISTORY),
    )
    problem = _problem(document, arrays, _models(start, document, arrays, "start")[0], loss)
    recipe, held_out = _recipe(document, problem, history), None
    if problem.folds is not None:
        (best,), step = _models(start, document, arrays, "best"), settings["best_step"]
        first = next(iter(_models(start, document, arrays, "first")), None)
        known: dict[str, Any] = fields(_HELD_OUT) | {"first_model": first}
        held_out = held_out_of(recipe, history, model=best, best_step=step, **known)
    later: dict[str, Any] = {"probe": {k: arrays[k] for k in arrays if k.startswith("probe/")}}
    later |= {"inputs": document.get("inputs"), "synthetic": document.get("synthetic_probe")}
    if "controls/rounding" in arrays:
        later["controls"] = Controls(**fields({"checkpoint": _CONTROLS}))
    described = {key: str(document["described"][key]) for key in _DESCRIBED}
    facts = Facts(described, document["beyond_plain_descent"])
    return Trajectory(recipe, history, held_out, facts, later)


def _problem(document: Document, arrays: Arrays, start: Any, loss: Any) -> Problem:
    X: Any = arrays.get("inputs", _INPUTS if document.get("inputs") else _DATASET)
    dtype = np.dtype(document["settings"]["dtype"])
    problem = Problem(start, loss, dtype, X, arrays["targets"], arrays.get("row_weights"))
    if document["neighbours"] is None:
        return problem
    scheme, folds = stored_settings.restore_neighbours(
        document["neighbours"], arrays, document.get("fold_sizes")
    )
    direct, fresh = bool(document["loss"]["in_target_units"]), None
    target = Target.inferred(problem.targets, loss, start.n_outputs, direct)
    lacking = any(isinstance(part, AbsentModel | Missing) for part in (start, loss))
    if isinstance(scheme, ReplaceOne) and not (lacking or isinstance(scheme.X, Missing)):
        fresh = read_examples(start, scheme.X, scheme.y, loss)[2:]
    return replace(problem, neighbours=scheme, folds=folds, target=target, replacements=fresh)


def _recipe(document: Document, problem: Problem, history: History) -> Recipe:
    settings, sizes = document["settings"], history.step_sizes
    algorithm = stored_settings.restore_algorithm(
        document["algorithm"], sizes, settings["automatic_steps"]
    )
    recipe = Recipe(
        problem,
        algorithm,
        document.get("planned_steps") or len(sizes),
        patience=settings.get("patience"),
        stop_exponent=settings.get("stop_exponent") if np.isscalar(algorithm.step_size) else None,
        keep_neighbours=history.best_neighbours is not None,
        evaluate_every=settings["evaluate_every"],
    )
    # Format 1 does not say which were asked for.
    kept = history.checkpoints[:-1].tolist()
    usual = kept == recipe.snapshot_steps[: len(kept)]
    asked = settings.get("checkpoints", None if usual else kept)
    return recipe if asked is None else replace(recipe, checkpoints=frozenset(asked))


def _models(start: Any, document: Document, arrays: Arrays, prefix: str) -> tuple[Any, ...]:
    """Return the stored models whose names begin so, in order."""
    models = []
    for name, keys in document["buffers"].items():
        if name.startswith(prefix):
            model = start.with_parameters(arrays[f"{name}/weights"])
            buffers = {key: arrays[f"{name}/buffer-{at}"] for at, key in enumerate(keys)}
            models.append(model.with_buffers(buffers) if buffers else model)
    return tuple(models)


def _probe(run: Trajectory[Any], rows: bool) -> Arrays:
    """Return a few synthetic rows with their outputs and losses, to check a user's code against."""
    # Format 1 has real rows instead, and without the code no others can be predicted.
    if "probe" in run.later and (rows or run.later["synthetic"]):
        return dict(run.later["probe"])
    if missing := missing_parts(run):
        raise InputError(f"This Run was loaded without {missing[0]}. Save it with rows=True.")
    inputs = run.X[:: -(-len(run.X) // _SAMPLED_ROWS)]
    if is_lazy(inputs):
        from stablegd.backends.pytorch.datasets import load

        inputs = load(inputs)
    targets = run.y[:: -(-len(run.y) // _PROBED_ROWS)]
    targets = targets[: 1 if run.recipe.problem.losses_only else None]
    inputs = _synthetic(inputs, len(targets), np.random.default_rng(0))
    outputs = run.model.predict(inputs)
    losses = run.loss.value(outputs.reshape(len(inputs), -1), targets.reshape(len(inputs), -1))
    found = {"inputs": inputs, "targets": targets, "outputs": outputs, "losses": losses}
    return {f"probe/{key}": array for key, array in found.items()}


def _synthetic(inputs: Packed, count: int, generator: np.random.Generator) -> Packed:
    """Draw each cell by itself, between its mean and most of the way to one of its extremes."""
    drawn = np.empty((count, *inputs.shape[1:]), inputs.dtype)
    for name in inputs.dtype.names or ():
        drawn[name] = _synthetic(inputs[name], count, generator)
    if not inputs.dtype.names:
        shares, mean = generator.uniform(-0.7, 0.7, drawn.shape), inputs.mean(axis=0)
        ends = np.where(shares > 0, inputs.max(axis=0), inputs.min(axis=0))
        values = mean + np.abs(shares) * (ends - mean)
        drawn[:] = values if inputs.dtype.kind == "f" else values.round()
    return drawn


def _agree(found: Floats, stored: Floats, dtype: str) -> bool:
    """Allow for another machine's rounding."""
    slack = (1e-3 if dtype == "float32" else 1e-8) * np.abs(np.nan_to_num(stored)).max()
    return found.shape == stored.shape and np.allclose(found, stored, 0, slack, equal_nan=True)
