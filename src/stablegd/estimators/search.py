"""The course of a fit: train the members, drop the hopeless ones, and blend the rest."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.estimators import kernels
from stablegd.estimators.blend import Blend, blend, fit_weights
from stablegd.estimators.folds import FEW_GROUPS, TrainingSet
from stablegd.estimators.kernels import KernelFit, KernelMember, KernelRidge
from stablegd.estimators.networks import Hyperparameters, candidates, train_network
from stablegd.estimators.predictor import (
    CrossFitted,
    Function,
    MemberResult,
    Predictor,
    Stage,
    StageProgress,
)
from stablegd.estimators.rescaling import Clipped, encoded_within, on_log_scale
from stablegd.estimators.trees import Boosting, boost
from stablegd.training.workers import Workers

# A member is hopeless at this many times the least risk, on at least this many held-out rows.
_HOPELESS, _ROWS_TO_JUDGE = 1.4, 100
_INNER_FOLDS = 4
# Takes models of a transformed target back to the target itself.
Back = Callable[[CrossFitted], CrossFitted]


def fit_predictor(
    data: TrainingSet,
    settings: Hyperparameters,
    nested: bool,
    progress: StageProgress,
    checkpoint_folder: Path | None,
) -> Predictor:
    """Fit the model of all rows, and each fold's.

    With `nested`, each fold's model is a whole fit of its own, on inner folds. So neither the
    scaling, nor the stopping step, nor any weight owes anything to the rows that it is judged on.
    """
    sample, whole = data.sample, Stage("Training")
    if not nested:
        return _Search(data, settings, whole, progress, checkpoint_folder).run()
    # An inner fit trains about half as many models.
    edges = np.append(0, 2 + np.arange(sample.n_folds + 1)) / (2 + sample.n_folds)
    stage = whole.part(whole, 0, edges[1])
    predictor = _Search(data, settings, stage, progress, checkpoint_folder).run()
    by_fold: list[Function] = []
    for fold in range(sample.n_folds):
        rows = sample.trained(fold)
        if rows.sum() < 2:
            by_fold.append(Blend((), np.empty(0), data.target.values[rows][0]))
            continue
        inner = sample.inner(fold, data.target, _INNER_FOLDS, settings.seed)
        within, back = encoded_within(data, rows, inner)
        stage = whole.part(f"Fold {fold + 1} of {sample.n_folds}", *edges[fold + 1 : fold + 3])
        folder = checkpoint_folder and checkpoint_folder / f"fold-{fold}"
        by_fold.append(back(_Search(within, settings, stage, progress, folder).run().full))
    return replace(predictor, by_fold=tuple(by_fold))


def needs_nesting(data: TrainingSet, splitter: object) -> bool:
    """Say whether the folds may differ so much that sharing anything between them would flatter."""
    sample = data.sample
    if sample.grouped and sample.n_units < FEW_GROUPS:
        return True
    # A splitter's folds may be times or groups, unless it shuffles single rows.
    shuffled = getattr(splitter, "shuffle", False) is True and not sample.grouped
    return bool(sample.unused) and sample.n_folds < FEW_GROUPS and not shuffled


class _Search:
    """The members so far, each with its held-out outputs (m, k)."""

    def __init__(
        self,
        data: TrainingSet,
        settings: Hyperparameters,
        stage: Stage,
        progress: StageProgress,
        checkpoint_folder: Path | None,
    ) -> None:
        self.data, self.settings, self.stage = data, settings, stage
        self.progress, self.folder = progress, checkpoint_folder
        self.members: dict[str, CrossFitted] = {}
        self.outputs: dict[str, Floats] = {}
        # A kernel that is learnt again, on another scale, starts from these.
        self.thetas: dict[str, dict[int | None, Floats]] = {}

    def run(self) -> Predictor:
        data, settings = self.data, self.settings
        networks = candidates(settings, data.target)
        if settings.activation != "auto":
            stage = self._stage(networks[0].name, 0, 1)
            return train_network(networks[0], data, settings, stage, self.progress, self.folder)

        with Workers(settings.n_jobs, at_most=data.sample.n_folds + 1) as workers:
            log_scale = self._add_kernels_and_trees(workers)
        trained = []
        for candidate, ends in zip(networks, [(0.65, 0.7), (0.7, 1)], strict=True):
            stage, to_beat = self._stage(candidate.name, *ends), self._least_risk()
            trained.append(
                train_network(candidate, data, settings, stage, self.progress, self.folder, to_beat)
            )
            self._add(candidate.title, trained[-1])

        outputs = np.array(list(self.outputs.values()))
        floor = data.target.floor(data.sample.weights)
        blended, weights = blend(list(self.members.values()), outputs, data, floor)
        results = [
            MemberResult(name, float(weight / (weights.sum() or 1)), data.risk(output))
            for name, weight, output in zip(self.members, weights, outputs, strict=True)
        ]
        trained.sort(key=lambda network: network.search.best.held_out_risk)
        search = replace(
            trained[0].search,
            candidates=tuple(network.search.best for network in trained),
            members=tuple(sorted(results, key=lambda result: -result.weight)),
            log_scale=log_scale,
        )
        return Predictor(blended.full, blended.by_fold, search)

    def _add_kernels_and_trees(self, workers: Workers) -> bool:
        """The first kernel is tried on both scales, and the better one serves the rest."""
        data, first = self.data, kernels.ON_RAMPS
        back: Back = self._as_logits if data.target.classes is not None else lambda models: models
        self._add_kernel(first, data, back, "", workers, 0, 0.2)
        suffix = ""
        if data.target.floor(data.sample.weights) is not None:
            logged, from_log = on_log_scale(data)
            to_beat = self._least_risk()
            tried = self._add_kernel(first, logged, from_log, ", log scale", workers, 0.2, 0.4)
            if tried is not None and self._least_risk() < to_beat:
                data, back, suffix = logged, from_log, ", log scale"
                log_risk = data.risk(tried.predict_held_out(data.inputs, data.sample.folds))
        self._add_kernel(kernels.ON_COMPONENTS, data, back, suffix, workers, 0.4, 0.5)

        stage, loss = self._stage("trees", 0.5, 0.65), data.target.loss.name
        trees = boost(
            data.inputs[:, :-1],
            data.target.values,
            data.sample,
            Boosting(loss, depth=5, rate=0.08, penalty=3.0 if loss == "squared" else 0.75),
            self.settings.seed,
            workers,
            lambda done, total: self.progress(stage, done, total),
            _HOPELESS * (log_risk if suffix else self._least_risk()),
        )
        self._add(f"boosted trees{suffix}", back(trees) if suffix else trees)
        return bool(suffix)

    def _add_kernel(
        self,
        member: KernelMember,
        data: TrainingSet,
        back: Back,
        suffix: str,
        workers: Workers,
        *ends: float,
    ) -> CrossFitted | None:
        """Fit the first few folds, and the rest unless those show the member to be hopeless.

        Returns:
            Its models of `data`'s own target, or None if it was dropped.
        """
        sample, thetas = data.sample, self.thetas.setdefault(member.name, {})
        fit = KernelFit(member, data, self.settings.seed, dict(thetas))
        stage, models = self._stage(member.name + suffix, *ends), list[KernelRidge]()

        def extend(folds: list[int | None]) -> None:
            for fold, (model, theta) in zip(folds, workers.map(fit, folds), strict=True):
                thetas[fold] = theta
                # Every fold's model then shares one copy of the training inputs.
                models.append(replace(model, pool=models[0].pool) if models else model)
                self.progress(stage, len(models), sample.n_folds + 1)

        held_out = np.cumsum(np.bincount(sample.folds[sample.scored]))
        early = max(2, int(held_out.searchsorted(_ROWS_TO_JUDGE)) + 1)
        if self.members and early <= sample.n_folds / 2:
            extend(list(range(early)))
            if self._is_hopeless(CrossFitted(models[0], tuple(models)), back):
                return None
        extend([*range(len(models), sample.n_folds), None])
        fitted = CrossFitted(models[-1], tuple(models[:-1]))
        self._add(member.name + suffix, back(fitted))
        return fitted

    def _is_hopeless(self, first_folds: CrossFitted, back: Back) -> bool:
        """Say whether the risk is far above the best member's, and by 1.5 standard errors."""
        data = self.data
        outputs = back(first_folds).predict_held_out(data.inputs, data.sample.folds)
        rows = ~np.isnan(outputs[:, 0])
        best = min(self.outputs.values(), key=data.risk)
        ours, theirs = (
            data.sample.weights[rows] * data.target.loss.value(f[rows], data.target.values[rows])
            for f in (outputs, best)
        )
        gaps = ours - theirs
        certain = gaps.mean() > 1.5 * gaps.std() / math.sqrt(len(gaps))
        return bool(certain and ours.sum() > _HOPELESS * theirs.sum())

    def _as_logits(self, models: CrossFitted) -> CrossFitted:
        """Turn regressions on the classes' indicators into logits, by Platt's scaling."""
        data, sample = self.data, self.data.sample
        # Indicators are fitted on a narrower scale than logits, and the pull is towards 1.
        outputs = 4 * models.predict_held_out(data.inputs, sample.folds)

        def scaled(inner: Function, fold: int | None) -> Function:
            rows = ~np.isnan(outputs[:, 0]) & sample.trained(fold)
            weight, offset = fit_weights(outputs[None], data, rows)
            return Blend((inner,), 4 * weight, offset)

        by_fold = tuple(scaled(inner, fold) for fold, inner in enumerate(models.by_fold))
        return CrossFitted(scaled(models.full, None), by_fold)

    def _add(self, name: str, models: CrossFitted) -> None:
        inputs, trained = self.data.inputs, self.data.sample.trained
        by_fold = (Clipped.around(one, inputs[trained(k)]) for k, one in enumerate(models.by_fold))
        self.members[name] = models = CrossFitted(Clipped.around(models.full, inputs), (*by_fold,))
        self.outputs[name] = models.predict_held_out(self.data.inputs, self.data.sample.folds)

    def _least_risk(self) -> float:
        return min(map(self.data.risk, self.outputs.values()))

    def _stage(self, name: str, *ends: float) -> Stage:
        return self.stage.part(f"{self.stage} ({name})", *ends)
