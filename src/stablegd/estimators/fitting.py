"""From a table's layout to a `Fitted`: merge equal rows, train, and measure the errors."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.base.errors import DataWarning, InputError, Notice, warn
from stablegd.base.threads import single_threaded_blas
from stablegd.base.weighted import totals
from stablegd.estimators.distillation import distil
from stablegd.estimators.encoding.columns import NumberEncoder
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.encoding.frames import weight_warnings
from stablegd.estimators.fitted import MIN_CLASS_ROWS, Fitted, unlearnt_classes
from stablegd.estimators.inference import InferenceModel
from stablegd.estimators.intervals import fit_spread, held_out_intervals
from stablegd.estimators.members.kernels import kernel_members
from stablegd.estimators.members.member import Context
from stablegd.estimators.members.networks import Hyperparameters
from stablegd.estimators.predictor import SearchResult, Stage, StageProgress
from stablegd.estimators.search import fit_predictor, needs_nesting
from stablegd.estimators.structure.layout import Layout
from stablegd.estimators.training_set import FEW_GROUPS, TrainingSet, merged_rows
from stablegd.heldout.calibration import LEVEL
from stablegd.heldout.folds import Folds, subset, take
from stablegd.heldout.result import HeldOut
from stablegd.heldout.target import Target
from stablegd.report.words import listed

# With this many copies of the average row, the held-out rows no longer resemble new ones.
_MANY_COPIES = 5
_SLIP = 1e-3
_LEAST_WEIGHT = 0.1


def fit_layout(
    layout: Layout,
    weights: Floats,
    folds: Folds,
    settings: Hyperparameters,
    progress: StageProgress,
    folder: Path | None,
) -> Fitted:
    """Train on the folds. If groups or a drift were found, measure the error without them too."""
    other_folds, target, other = layout.other_folds(settings.seed), layout.target, None
    layout.rows.encoder.notices.extend(folds.notices)
    stage = Stage("Training", 0, 1 if other_folds is None else 0.75)
    fitted = _train(layout.rows, target, weights, folds, settings, stage, progress, folder, True)
    if other_folds is not None:
        stage, folder = (
            Stage("Training on shuffled folds", stage.end, 1),
            folder and folder / "shuffled",
        )
        how = with_main_members(settings, fitted.predictor.search), stage, progress, folder
        other = refit(layout.with_labels, target, weights, other_folds, *how).score
    score, measured = held_out(fitted).score, {}
    if (sites := layout.found.sites) is not None and sites.columns and target.scale:
        measured = dict.fromkeys(sites.columns, float(np.sqrt(sites.excess) / len(sites.columns)))
    clock = fitted.encoder.columns.get(layout.time_name)
    if (
        layout.times is not None
        and isinstance(clock, NumberEncoder)
        and clock.scale
        and target.scale
    ):
        # The error looks one window ahead, and may grow by half for each further one.
        window = (
            np.median([np.ptp(layout.times[test]) for test in folds.tests]) or clock.scale.spread
        )
        measured[layout.time_name] = float(
            np.sqrt(2 * score.risk) / 2 * clock.scale.spread / window
        )
    return replace(fitted, measured=measured, structure=tuple(layout.told(score, other)))


def with_main_members(settings: Hyperparameters, search: SearchResult) -> Hyperparameters:
    """Return the settings for a further fit, which need not try members that had little weight."""
    if settings.activation != "auto":
        return settings
    main = {member.name for member in search.members if member.weight >= _LEAST_WEIGHT}
    # On other folds a flexible member may earn the weight that a line has here.
    kernel = kernel_members()[0].name + ", log scale" * search.log_scale
    return replace(settings, only=main | {"linear network", kernel})


def refit(rows: Encoded, target: Target, weights: Floats, folds: Folds, *how: Any) -> HeldOut:
    """Return only the held-out result on some other folds. `how` goes on as for `_train`."""
    return held_out(_train(rows, target, weights, folds, *how))


def _train(
    rows: Encoded,
    target: Target,
    weights: Floats,
    folds: Folds,
    settings: Hyperparameters,
    stage: Stage,
    progress: StageProgress,
    folder: Path | None,
    to_keep: bool = False,
) -> Fitted:
    """A model that is not to be kept gives no warnings, and has no model of its spread."""
    distinct = merged_rows(rows.inputs, target, folds)
    first, weights = np.unique(distinct, return_index=True)[1], totals(distinct, weights)
    inputs, target, used = rows.inputs[first], target[first], weights > 0
    folds = _in_training_order(take(folds, first), used)
    sample = distinct, target, weights, folds
    if to_keep:
        warn([*rows.encoder.notices, *sample_warnings(*sample)])
    # A row with a slip still gets a held-out prediction, but must not pull the model.
    pull = weights * np.where(
        np.isin(np.arange(len(first)), distinct[rows.encoder.slips]), _SLIP, 1
    )
    own = rows[first[used]]
    (columns, numeric), kept = rows.encoder.sources, subset(folds, used)
    data = TrainingSet(
        own.inputs, columns, numeric, target[used], pull[used], kept, own.given, to_keep
    )
    nested = to_keep and needs_nesting(data.folds)
    with single_threaded_blas():
        predictor = fit_predictor(data, settings, nested, stage, progress, folder)
        if to_keep:
            predictor = distil(predictor, data, nested, settings.seed, settings.n_jobs)
        outputs = predictor.predict_held_out(inputs, folds.of_row, rows[first].given)
    spread, spreads = None, np.ones_like(weights)
    if target.classes is None and to_keep:
        context, residuals = Context(settings.seed, settings.n_jobs), target.values - outputs
        features = np.hstack([inputs[:, :-1], outputs])
        for name, coder in rows.encoder.columns.items():
            if isinstance(coder, NumberEncoder) and coder.is_time:
                # One calm window says nothing of the next, and the prediction may follow the time.
                features[:, [rows.encoder.blocks[name].start, -1]] = 0
        spread, spreads = fit_spread(features, residuals, pull, folds, context)
    return Fitted(
        rows.encoder, *sample, predictor, outputs, settings.seed, spread, spreads, nested, {}
    )


def _in_training_order(folds: Folds, used: Mask) -> Folds:
    """Order the folds as `subset` will for the rows with weight, which every fold needs."""
    if len(subset(folds, used)) < len(folds):
        raise InputError(
            "A split of neighbours trains or tests only on rows of weight 0. Drop those rows "
            "before splitting."
        )
    tests = sorted(folds.tests, key=lambda test: test[used[test]][0])
    return folds if folds.unused else replace(folds, tests=tuple(tests))


def for_inference(fitted: Fitted) -> InferenceModel:
    """Return the part of a fit that predicts new rows."""
    held, target, predictor = held_out(fitted), fitted.target, fitted.predictor
    sample = fitted.distinct_of_row, target, fitted.weights, fitted.folds
    notices = [*fitted.structure, *fitted.encoder.notices, *sample_warnings(*sample)]
    if repeated := held.folds.n - fitted.folds.n:
        text = f"{repeated:,} row(s) repeat another row, and were held out together with it."
        notices.append(Notice(text))
    sizes: Floats = np.empty(0)
    if target.classes is not None:
        sizes = totals(target.class_numbers[fitted.used], fitted.weights[fitted.used])
    return InferenceModel(
        encoder=fitted.encoder,
        target=replace(target, values=target.values[:0], given=None),
        function=predictor.full,
        spread=fitted.spread,
        scores=fitted.scores,
        limits=fitted.limits,
        shares=sizes / fitted.weights.sum(),
        measured=fitted.measured,
        seed=fitted.seed,
        search=predictor.search,
        held_out=held,
        notices=notices,
    )


def held_out(fitted: Fitted) -> HeldOut:
    """Return the result for the rows as given, among which a distinct row's weight is shared."""
    distinct, target = fitted.distinct_of_row, fitted.target
    rows, weights = distinct[fitted.folds.tested[distinct]], fitted.weights / np.bincount(distinct)
    weights[distinct[fitted.encoder.slips]] = 0
    known: dict[str, Any]
    if target.classes is None:
        known = {"spreads": fitted.spreads, "intervals": held_out_intervals(fitted, LEVEL)}
    else:
        small, given = unlearnt_classes(target, fitted.folds, fitted.used), target.class_numbers
        known = {"unlearnt": (given < 0) | small[given]}
    known = {name: values[rows] for name, values in known.items()}
    folds = take(fitted.folds, distinct)
    return HeldOut.of(folds, target[distinct], fitted.outputs[rows], weights[distinct], **known)


def sample_warnings(
    distinct: Indices, target: Target, weights: Floats, folds: Folds
) -> list[Notice]:
    """Warn of many copies, few groups, uneven weights and small classes among distinct rows."""
    used, texts = weights > 0, []
    if not folds.grouped and (rows := used[distinct].sum()) >= _MANY_COPIES * used.sum():
        texts.append(
            f"Only {used.sum():,} of the {rows:,} rows are distinct. Copies are held out together, "
            "so the held-out error is that of rows never seen, and training may stop too early."
        )
    if folds.grouped and (count := len(np.unique(folds.units[used & folds.tested]))) < FEW_GROUPS:
        texts.append(
            f"The held-out error rests on only {count} group(s), so it is uncertain, and so is "
            "its standard error: a new group may do much better or worse. More groups would "
            "help more than more rows."
        )
    found = [*map(DataWarning, texts), *weight_warnings(weights[used])]
    if target.classes is not None and (small := unlearnt_classes(target, folds, used)).any():
        text = (
            f"Too few rows to learn the class(es) {listed(target.classes[small].tolist())}: each "
            f"needs at least {MIN_CLASS_ROWS} distinct rows, in more than one fold. Their rows are "
            "not scored as suspect. Add rows, in several groups if there are groups, or merge "
            "classes."
        )
        found.append(DataWarning(text))
    return found
