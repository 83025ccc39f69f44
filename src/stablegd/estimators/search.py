"""The course of a fit: train the members, drop the hopeless ones, and blend the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.estimators.blend import Blend, blend
from stablegd.estimators.members.kernels import kernel_members
from stablegd.estimators.members.member import HOPELESS, Context, Fit, Member
from stablegd.estimators.members.networks import Hyperparameters, network_members
from stablegd.estimators.members.trees import TreesMember
from stablegd.estimators.predictor import (
    CrossFitted,
    Function,
    MemberResult,
    Predictor,
    Stage,
    StageProgress,
)
from stablegd.estimators.rescaling import Clipped, encoded_within, on_log_scale
from stablegd.estimators.training_set import FEW_GROUPS, TrainingSet
from stablegd.heldout.folds import Folds, inner

_INNER_FOLDS = 4


def fit_predictor(
    data: TrainingSet,
    settings: Hyperparameters,
    nested: bool,
    whole: Stage,
    progress: StageProgress,
    checkpoint_folder: Path | None,
) -> Predictor:
    """Fit the model of all rows, and each fold's.

    With `nested`, each fold's model is a whole fit of its own, on inner folds. So neither the
    scaling, nor the stopping step, nor any weight owes anything to the rows that it is judged on.
    """
    folds = data.folds
    if not nested:
        return _Search(data, settings, whole, progress, checkpoint_folder).run()
    # An inner fit trains about half as many models.
    edges = np.append(0, 2 + np.arange(len(folds) + 1)) / (2 + len(folds))
    stage = whole.part(whole, 0, edges[1])
    predictor = _Search(data, settings, stage, progress, checkpoint_folder).run()
    by_fold: list[Function] = []
    for fold in range(len(folds)):
        rows = folds.trained(fold)
        if rows.sum() < 2:
            by_fold.append(Blend((), np.empty(0), data.target.values[rows][0]))
            continue
        own = inner(folds, fold, data.target.strata, _INNER_FOLDS, settings.seed)
        within, back = encoded_within(data, rows, own)
        stage = whole.part(f"Fold {fold + 1} of {len(folds)}", *edges[fold + 1 : fold + 3])
        folder = checkpoint_folder and checkpoint_folder / f"fold-{fold}"
        by_fold.append(back(_Search(within, settings, stage, progress, folder).run().full))
    return replace(predictor, by_fold=tuple(by_fold))


def needs_nesting(folds: Folds) -> bool:
    """Say whether the folds may differ so much that sharing anything between them would flatter."""
    if folds.grouped and len(np.unique(folds.units[folds.tested])) < FEW_GROUPS:
        return True
    # A splitter's folds may be times or groups, unless it shuffles single rows.
    return bool(folds.unused) and len(folds) < FEW_GROUPS and (folds.grouped or not folds.shuffled)


@dataclass
class _OnLogScale:
    """Fits members to the target's logarithm, and gives their models of the target itself.

    Attributes:
        to_beat: The held-out risk of the first such member, on that scale.
    """

    member: Member
    to_beat: float = math.inf

    @property
    def name(self) -> str:
        return f"{self.member.name}, log scale"

    def fit(self, data: TrainingSet, context: Context) -> Fit | None:
        (logged, back), judge = on_log_scale(data), context.is_hopeless
        hopeless = judge and (lambda models: judge(back(models)))
        fit = self.member.fit(logged, replace(context, to_beat=self.to_beat, is_hopeless=hopeless))
        if fit is not None and self.to_beat == math.inf:
            self.to_beat = logged.risk(fit.models.predict_held_out(data.inputs, data.folds.of_row))
        return fit and replace(fit, models=back(fit.models))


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
        self.fits: dict[str, Fit] = {}
        self.outputs: dict[str, Floats] = {}

    def run(self) -> Predictor:
        data, networks = self.data, network_members(self.settings, self.data.target)
        # They go first, so that one that fails does so soon.
        for member in self.settings.members:
            self._add(member, 0, 0.05)
        if self.settings.activation != "auto" and self.settings.members:
            self._add(networks[0], 0.05, 1)
            return self._blended(False)
        if self.settings.activation != "auto":
            fit = networks[0].fit(data, self._context(networks[0], 0, 1))
            assert fit.history is not None
            alone = MemberResult(networks[0].name, 1.0, fit.history.best.held_out_risk)
            models, limits = fit.models, data.target.limits(data.weights)
            if limits[0] is not None:
                models = models.map(lambda net, _: Blend((net,), np.ones(1), np.zeros(1), *limits))
            return Predictor(models.full, models.by_fold, replace(fit.history, members=(alone,)))

        first, second = kernel_members()
        later: list[Member] = [second, TreesMember()]
        self._add(first, 0, 0.2)
        # The first kernel is tried on both scales, and the better one serves the next two members.
        logged = _OnLogScale(first)
        if data.target.is_skewed(data.weights):
            self._add(logged, 0.2, 0.4)
        risks = [
            data.risk(self.outputs[m.name]) if m.name in self.fits else math.inf
            for m in (logged, first)
        ]
        log_scale = risks[0] < risks[1]
        if (only := self.settings.only) is not None:
            log_scale = any(replace(logged, member=member).name in only for member in later)
        if log_scale:
            later = [replace(logged, member=member) for member in later]
        for member, ends in zip(
            [*later, *networks], pairwise([0.4, 0.5, 0.65, 0.7, 1]), strict=True
        ):
            self._add(member, *ends)
        return self._blended(log_scale)

    def _blended(self, log_scale: bool) -> Predictor:
        data, outputs = self.data, np.array(list(self.outputs.values()))
        blended, weights = blend([fit.models for fit in self.fits.values()], outputs, data)
        results = [
            MemberResult(name, float(weight / (weights.sum() or 1)), data.risk(output))
            for name, weight, output in zip(self.fits, weights, outputs, strict=True)
        ]
        histories = [fit.history for fit in self.fits.values() if fit.history is not None]
        histories.sort(key=lambda history: history.best.held_out_risk)
        search = replace(
            histories[0],
            candidates=tuple(history.best for history in histories),
            members=tuple(sorted(results, key=lambda result: -result.weight)),
            log_scale=log_scale,
        )
        return Predictor(blended.full, blended.by_fold, search)

    def _add(self, member: Member, start: float, end: float) -> None:
        inputs, folds = self.data.inputs, self.data.folds
        if (only := self.settings.only) is not None and member.name not in only:
            return
        if (fit := member.fit(self.data, self._context(member, start, end))) is not None:
            models = fit.models
            if not models.full.takes_given:
                models = models.map(lambda one, k: Clipped.around(one, inputs[folds.trained(k)]))
            self.fits[member.name] = replace(fit, models=models)
            self.outputs[member.name] = models.predict_held_out(
                inputs, folds.of_row, self.data.given
            )

    def _context(self, member: Member, start: float, end: float) -> Context:
        stage = self.stage.part(f"{self.stage} ({member.name})", start, end)
        settings, judge = self.settings, self._is_hopeless if self.fits else None
        progress = partial(self.progress, stage)
        return Context(
            settings.seed, settings.n_jobs, progress, self.folder, self._least_risk(), judge
        )

    def _is_hopeless(self, first_folds: CrossFitted) -> bool:
        """Say whether the risk is far above the best member's, and by 1.5 standard errors."""
        data = self.data
        outputs = first_folds.predict_held_out(data.inputs, data.folds.of_row)
        rows = ~np.isnan(outputs[:, 0])
        best = min(self.outputs.values(), key=data.risk)
        ours, theirs = (
            data.weights[rows] * data.target.loss.value(f[rows], data.target.values[rows])
            for f in (outputs, best)
        )
        gaps = ours - theirs
        certain = gaps.mean() > 1.5 * gaps.std() / math.sqrt(len(gaps))
        return bool(certain and ours.sum() > HOPELESS * theirs.sum())

    def _least_risk(self) -> float:
        return min(map(self.data.risk, self.outputs.values()), default=math.inf)
