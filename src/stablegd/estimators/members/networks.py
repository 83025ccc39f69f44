"""Two-layer networks, each stopped at the step where its neighbours' held-out risk is lowest."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from stablegd.base.arrays import Floats, Indices, choose
from stablegd.base.threads import single_threaded_blas
from stablegd.estimators.members.member import Context, Fit, Member
from stablegd.estimators.predictor import (
    CandidateResult,
    CrossFitted,
    Function,
    Inputs,
    SearchResult,
)
from stablegd.estimators.training_set import TrainingSet
from stablegd.heldout.target import Target
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.two_layer import TwoLayerNet
from stablegd.optim.algorithm import Algorithm
from stablegd.optim.optimizers import GradientDescent
from stablegd.training.problem import build_problem
from stablegd.training.recipe import Recipe
from stablegd.training.train import execute
from stablegd.training.trajectory import Trajectory

_PATIENCE = 200
# In a blend, a network must show at each of these steps that it may yet come within this factor of
# the best member's risk.
_REVIEWS = {25: 2.5, 50: 1.5, 100: 1.1, 300: 0.9, 800: 0.9}


@dataclass(frozen=True, eq=False)
class Network(Function):
    net: TwoLayerNet

    @property
    def cost(self) -> int:
        return self.net.width

    def predict(self, inputs: Floats) -> Floats:
        return self.net.layers.predict(inputs)

    def predict_swapped(
        self, inputs: Floats, rows: Indices, source_rows: Indices, blocks: list[Inputs]
    ) -> Iterator[Floats]:
        # Only one block changes, so a wide table costs no more for each column than a thin one.
        net, own, others = self.net.layers, inputs[rows], inputs[source_rows]
        sums = own @ net.hidden.T
        for block in blocks:
            change = (others[..., block] - own[:, block]) @ net.hidden[:, block].T
            yield net.scale * (net.activation.value(sums + change) @ net.output)


@dataclass(frozen=True)
class Hyperparameters:
    """The settings that the user can fix. "auto" leaves one to the held-out risk.

    Attributes:
        members: The user's own.
        only: If it is not None, the names of the members to try.
    """

    width: int
    activation: str
    weight_decay: float | Literal["auto"]
    max_steps: int
    seed: int
    n_jobs: int | None
    members: Sequence[Member] = ()
    only: Collection[str] | None = None


@dataclass(frozen=True)
class Candidate:
    """One way to start and train a network.

    Attributes:
        input_gain: Inputs are multiplied by this in training, which makes the hidden layer learn
            faster than the output layer.
        initial_scale: The spread of a neuron's sum at the start, on a row of length 1.
        output_size: The size of each output weight at the start.
        decay: The weight decay, times the number of rows.
    """

    name: str
    activation: str
    input_gain: float
    initial_scale: float
    output_size: float = 1.0
    decay: float = 0.0
    width: int | None = None


_BOUNDED = Candidate("tanh", "tanh", input_gain=1.75, initial_scale=1.5, decay=0.003)
_UNBOUNDED = Candidate("gelu", "gelu", input_gain=3.0, initial_scale=1.0)
# Large output weights keep every sum tiny, where tanh is a straight line. So a table that is simply
# linear gets the fit that it deserves, for little extra time.
_LINEAR = Candidate(
    "linear", "tanh", input_gain=1.0, initial_scale=0.001, output_size=50.0, width=8
)


@dataclass(frozen=True)
class NetworkMember:
    """A network and its neighbours, with checkpoints in a subfolder of their own."""

    candidate: Candidate
    settings: Hyperparameters

    @property
    def name(self) -> str:
        return f"{self.candidate.name} network"

    def fit(self, data: TrainingSet, context: Context) -> Fit:
        candidate, settings, name = self.candidate, self.settings, self.candidate.name
        inputs, targets = data.inputs * candidate.input_gain, data.target.values
        width, decay = candidate.width or settings.width, settings.weight_decay
        start = TwoLayerNet.random(inputs.shape[1], width, context.seed, n_outputs=targets.shape[1])
        hidden = start.hidden * (candidate.initial_scale / candidate.input_gain)
        decay = candidate.decay / len(inputs) if decay == "auto" else decay
        basis, untouched = None, 0.0
        if context.to_beat < math.inf and decay == 0 and inputs.shape[1] > 1.5 * len(inputs):
            # Descent moves the hidden weights only in the rows' span, so train in a basis of it.
            with single_threaded_blas():
                basis = np.linalg.qr(inputs.T)[0]
                untouched = hidden - hidden @ basis @ basis.T
                inputs, hidden, name = inputs @ basis, hidden @ basis, f"{name}-span"
        output = start.output * candidate.output_size
        start = TwoLayerNet(hidden, output, candidate.activation, trained="both")
        problem = build_problem(
            start,
            inputs,
            targets,
            data.target.loss,
            data.folds,
            dtype="float32",
            sample_weight=data.weights,
        )
        algorithm = Algorithm(GradientDescent("auto", decay), step_size="auto")
        recipe = Recipe(problem, algorithm, 0, frozenset(), _PATIENCE, keep_neighbours=True)
        run = self._train(recipe, name, context)
        held = run.held_out
        assert held is not None

        def on_plain_inputs(net: TwoLayerNet) -> Network:
            with single_threaded_blas():
                weights = net.hidden if basis is None else net.hidden @ basis.T + untouched
            weights = weights * candidate.input_gain
            return Network(TwoLayerNet(weights, net.output, net.activation, trained="both"))

        full, *by_fold = map(on_plain_inputs, (held.model, *(run.best_neighbours or ())))
        best = int(np.argmin(held.risk))
        result = CandidateResult(candidate.name, run.weight_decay, float(held.risk[best]), best)
        history = SearchResult((result,), width, run.train_risk, held.risk, ())
        return Fit(CrossFitted(full, tuple(by_fold)), history)

    def _train(self, recipe: Recipe, name: str, context: Context) -> Trajectory[Any]:
        """Train from one review to the next, as long as the network may yet be of use."""
        most, run = self.settings.max_steps, None
        reviews = () if context.to_beat == math.inf else _REVIEWS
        for steps in [*(step for step in reviews if step < most), most]:
            folder = context.checkpoint_folder
            run = execute(
                replace(recipe, most_steps=steps),
                context.n_jobs,
                lambda done, _: context.progress(done, most),
                folder and folder / (name if steps == most else f"{name}-{steps}"),
                run,
            )
            ended = steps == most or run.stop_reason != "completed"
            if ended or not _may_reach(run, _REVIEWS[steps] * context.to_beat):
                break
        assert run is not None
        return run


def _may_reach(run: Trajectory[TwoLayerNet], risk: float) -> bool:
    """Say whether two more doublings of the steps would do, if each gained as much as the last."""
    assert run.held_out_risk is not None
    half, now = run.held_out_risk[: run.steps // 2].min(), run.held_out_risk.min()
    return bool(now < half and now**3 < risk * half**2)


def network_members(settings: Hyperparameters, target: Target) -> list[NetworkMember]:
    """Return the networks of the blend, or the one that the settings name."""
    # A boundary between classes gains from sharper bends than a smooth target does.
    unbounded = _UNBOUNDED if target.classes is None else replace(_UNBOUNDED, initial_scale=3.0)
    names = {name: name for name in ("auto", *ACTIVATIONS)}
    name = choose(settings.activation, names, "activation")
    if name == "auto":
        return [NetworkMember(_LINEAR, settings), NetworkMember(unbounded, settings)]
    like = unbounded if math.isinf(ACTIVATIONS[name].max_value) else _BOUNDED
    return [NetworkMember(replace(like, name=name, activation=name), settings)]
