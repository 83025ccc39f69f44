"""`train`: check the request, and make a recipe of it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

from numpy.typing import ArrayLike, DTypeLike

from stablegd.backends.pytorch.entry import any_loss
from stablegd.base.arrays import as_count
from stablegd.base.errors import InputError
from stablegd.heldout.splitting import Neighbours
from stablegd.models.losses import LossLike
from stablegd.models.protocol import require_model
from stablegd.optim.algorithm import Algorithm, DefaultStep, StepSize
from stablegd.optim.optimizers import GradientDescent, Momentum
from stablegd.runs.run import Run, trained
from stablegd.runs.seen import require_unseen
from stablegd.training.problem import build_problem
from stablegd.training.recipe import Recipe
from stablegd.training.train import Progress, default_step, follows_the_risk
from stablegd.training.trajectory import ModelT


def train(
    model: ModelT,
    X: object,
    y: ArrayLike | None = None,
    loss: LossLike = "squared",
    step_size: StepSize | None = None,
    steps: int = 100,
    neighbours: Neighbours | None = None,
    *,
    groups: ArrayLike | None = None,
    algorithm: Algorithm | None = None,
    momentum: Momentum = 0.0,
    weight_decay: float = 0.0,
    sample_weight: ArrayLike | None = None,
    patience: int | None = None,
    stop_exponent: float | None = None,
    test: object = None,
    evaluate_on: object = None,
    evaluate_every: int = 1,
    checkpoints: Iterable[int] | None = None,
    keep_neighbours: bool = False,
    dtype: DTypeLike = "float64",
    n_jobs: int | None = None,
    progress: Progress | None = None,
    checkpoint_folder: str | os.PathLike[str] | None = None,
) -> Run[ModelT]:
    """Train a model on the data and on its neighbours, which leave out or replace some rows.

    The default is full-batch gradient descent, w ← w − η·∇R(w), where R is the summed loss over a
    run's rows, divided by the full sample's n. All runs share the start, the step sizes, and any
    batches and noise. The data are used as given, without rescaling.

    Args:
        model: The start. It is not changed.
        X: Inputs (n, d), or for a PyTorch module whatever it takes: a tensor, a dict or a tuple
            of them, or a map-style Dataset.
        y: Targets (n,) or (n, k). Leave it out if X holds them: a Dataset of (inputs, target), or a
            dict with "labels".
        loss: "squared", "logistic", "pseudo_huber", "log_cosh" or "softmax", a loss object, or a
            PyTorch function of (outputs, targets) that gives each row's loss.
        step_size: A constant, one value per step, or a function of the step number. The default
            is the safe step of the theorems, which is usually much too small to learn quickly.
            "auto" is 0.8/λmax of the full run, measured as it goes, and it never grows.
        steps: The number of steps, or with a stopping rule the most.
        neighbours: The other runs to train, which give the held-out risk and the stability: a
            scheme, a number of folds, a scikit-learn splitter, (train, test) pairs or a `Folds`.
        groups: A label for each row, such as its subject. Rows with one label are held out
            together and count as one observation, and splits that part them are refused.
        algorithm: Any optimiser, schedule and batch size, in place of `step_size`, `momentum` and
            `weight_decay`.
        momentum: Nesterov's μ, or "auto" for min(0.99, t/(t + 3)) at step t.
        weight_decay: Adds weight_decay·w to the gradient. The risks do not include its penalty.
        sample_weight: (n,). The training and held-out risks become weighted means.
        patience: Stop once the held-out risk has not improved for this many steps.
        stop_exponent: α. Stop at the last step with ηT ≤ n^α, a rule that is fixed in advance and
            so is covered by the theorems.
        test: (X_test, y_test), or a Dataset or a dict that holds both, to score the full run.
        evaluate_on: If X is a Dataset with random augmentation, the same rows without it. Every
            risk is measured on these.
        evaluate_every: Measure the risks every this many steps, and at the last.
        checkpoints: The steps at which to keep the model and measure stability, besides the first
            and the last. The default is 1, 2, 4, 8 and so on times `evaluate_every`.
        keep_neighbours: Keep each neighbour's model at the best step, as `best_neighbours`.
        dtype: The working precision, "float32" or "float64". A PyTorch module uses its own.
        n_jobs: The number of threads. None means all cores, or what `joblib.parallel_config` says.
        progress: Called with the steps taken and the most steps, after each round.
        checkpoint_folder: Where to save the state of all runs as they go. The same call resumes
            from there, to the same result.

    Raises:
        InputError: The data or a setting cannot be used.
        DivergenceError: A run blew up.
        TooLargeError: The job would not fit in memory.
        Interrupted: Ctrl-C was pressed. Its `run` is the Run so far.
    """
    require_model(model)
    steps = as_count(steps, "The number of steps", 0)
    problem = build_problem(
        model,
        X,
        y,
        any_loss(loss),
        neighbours,
        groups=groups,
        test=test,
        evaluate_on=evaluate_on,
        dtype=dtype,
        sample_weight=sample_weight,
    )
    require_unseen(problem)
    if patience is not None:
        patience = as_count(patience, "patience")
        if neighbours is None:
            raise InputError(
                "patience stops on the held-out risk, which needs neighbours. "
                "Pass neighbours=KFold(10), for example."
            )
    if checkpoints is not None:
        if not isinstance(checkpoints, Iterable):
            raise InputError(
                f"checkpoints is {checkpoints!r}. List step numbers, such as [10, 100]."
            )
        checkpoints = frozenset(as_count(step, "A checkpoint", 0) for step in checkpoints)
    built = Algorithm(GradientDescent(momentum, weight_decay), step_size=step_size)
    if algorithm is None:
        algorithm = built
    elif not isinstance(algorithm, Algorithm):
        raise InputError(f"algorithm is {algorithm!r}. Pass a stablegd.Algorithm.")
    elif step_size is not None or built.beyond_plain_descent():
        raise InputError(
            "The algorithm already says how the weights move. Leave out step_size, momentum and "
            "weight_decay."
        )
    if (algorithm.automatic or algorithm.uses_torch) and stop_exponent is not None:
        raise InputError("stop_exponent needs step sizes that are fixed in advance. Give a number.")
    if algorithm.step_size is None and not algorithm.uses_torch:
        if algorithm.batch_size is not None:
            raise InputError("Batches have no default step size. Give Algorithm a step_size.")
        algorithm = replace(algorithm, step_size=DefaultStep(default_step(problem, steps)))
    recipe = Recipe(
        problem,
        algorithm.detached(),
        steps,
        checkpoints,
        patience,
        stop_exponent,
        bool(keep_neighbours),
        as_count(evaluate_every, "evaluate_every"),
    )
    if algorithm.automatic and not follows_the_risk(recipe):
        raise InputError(
            'step_size="auto" follows the curvature of one fixed loss, which batches, clipping, '
            "noise and batch statistics do not have. Give a number, or call module.eval()."
        )
    return trained(recipe, n_jobs, progress, checkpoint_folder)
