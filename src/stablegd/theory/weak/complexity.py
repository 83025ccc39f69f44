"""`complexity`: the measures of a network's size in Richards & Rabbat (2021), Section A.2.

The interaction of two layers is K(A, v) = max over ‖z‖∞ ≤ 1 of ‖Σ_j z_j·v_j·A_j‖. This is the ∞→2
norm of Bᵀ, where B has the rows v_j·A_j. Computing it is NP-hard, so it is enumerated for a few
neurons and bracketed for many.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats, as_nonnegative
from stablegd.base.errors import InputError
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.models.two_layer import TwoLayerNet

EXACT_UP_TO = 20

_MOST_ITERATIONS = 64
_CLOSE_ENOUGH = 1.001
# The relaxation has a solution of low rank, so more columns than this only cost time.
_MOST_COLUMNS = 32
_STARTS = 16


@dataclass(frozen=True)
class Bracket:
    """A number that is too costly to compute, between two ends.

    Attributes:
        lower: A value that is never above the number.
        upper: A value that is never below it. A bound must use this one.
    """

    lower: float
    upper: float

    @property
    def exact(self) -> bool:
        """Whether the ends agree, up to rounding."""
        return self.upper <= self.lower * (1 + 1e-12)


@dataclass(frozen=True)
class Complexity:
    """The size of hidden weights A and output weights v, computed from the weights alone.

    Attributes:
        total_weight: scale·Σ_j |v_j|·‖A_j‖, which is never below scale·K.
        norm_term: ‖A‖_F² + √horizon·‖v‖.
        interaction: K, the largest ‖Σ_j z_j·v_j·A_j‖ over signs z. This is an ∞→2 norm.
        penalty: H = norm_term + K, the regulariser of Theorem 4.
        nonconvexity: G_C at C = 1, which is scale·(‖A‖_F² + K). G_C is proportional to C.
        scale: width^−scaling. The paper compares scale·H with the Total Weight.
    """

    total_weight: float
    norm_term: float
    interaction: Bracket
    penalty: Bracket
    nonconvexity: Bracket
    scale: float


def complexity(
    net: TwoLayerNet | ThreeLayerNet,
    start: TwoLayerNet | ThreeLayerNet | None = None,
    *,
    horizon: float = 0.0,
) -> Complexity:
    """Measure a network's weights or, given `start`, their displacement from it.

    K is exact for up to 20 neurons, and bracketed for more. A ThreeLayerNet is measured as the
    two-layer network that computes the same function: A = first_width^−scaling·middle @ first.

    Args:
        net: A network with one output.
        start: A network of the same shape and scaling, such as `run.start`.
        horizon: ηt, the sum of the step sizes, by whose root H weighs the output weights.
    """
    horizon = as_nonnegative(horizon, "horizon")
    hidden, output = _weights(net, "net")
    if start is not None:
        start_hidden, start_output = _weights(start, "start")
        if start_hidden.shape != hidden.shape or start.scaling != net.scaling:
            raise InputError(
                f"net is {net!r}, but start is {start!r}. Pass a start with the same width, "
                "inputs and scaling, such as run.start."
            )
        hidden, output = hidden - start_hidden, output - start_output

    scale, coupled = net.layers.scale, interaction(hidden, output)
    squares = np.einsum("ja,ja->j", hidden, hidden)
    squared_norm = float(squares.sum())
    norm_term = squared_norm + math.sqrt(horizon) * math.hypot(*output)
    return Complexity(
        total_weight=scale * float(np.abs(output) @ np.sqrt(squares)),
        norm_term=norm_term,
        interaction=coupled,
        penalty=Bracket(norm_term + coupled.lower, norm_term + coupled.upper),
        nonconvexity=Bracket(
            scale * (squared_norm + coupled.lower), scale * (squared_norm + coupled.upper)
        ),
        scale=scale,
    )


def _weights(net: object, name: str) -> tuple[Floats, Floats]:
    if not isinstance(net, TwoLayerNet | ThreeLayerNet):
        raise InputError(
            f"{name} is a {type(net).__name__}. Pass a TwoLayerNet or a ThreeLayerNet, "
            "such as run.model."
        )
    if net.n_outputs != 1:
        raise InputError(
            f"{name} has {net.n_outputs} outputs, but these measures are defined for one. "
            "Build a network from one column of its output weights."
        )
    return net.layers.hidden, net.output.ravel()


def interaction(hidden: Floats, output: Floats, exact_up_to: int = EXACT_UP_TO) -> Bracket:
    """Bracket K for hidden (M, d) and output (M,), exactly if few enough rows of B are not zero."""
    hidden_size, output_size = float(np.abs(hidden).max()), float(np.abs(output).max())
    # K is linear in each layer, so the work is done where squares neither overflow nor underflow.
    hidden, output = hidden / (hidden_size or 1.0), output / (output_size or 1.0)
    rows = output[:, None] * hidden
    size = float(np.abs(rows).max())
    if not size:
        return Bracket(0.0, 0.0)
    live = np.abs(rows).max(axis=1) > 1e-100 * size
    hidden, output, rows = hidden[live], output[live], rows[live] / size
    if len(rows) <= exact_up_to:
        lower = upper = float(np.linalg.norm(_enumerated_signs(rows) @ rows))
    else:
        upper, vectors = _relax(rows)
        by_layers = np.linalg.norm(output) * _spectral_norm(hidden)
        upper = min(upper, float(by_layers) / size, singular_vector_bound(hidden, output) / size)
        planes = np.random.default_rng(0).standard_normal((vectors.shape[1], _STARTS))
        lower = float(np.linalg.norm(_ascend(rows, vectors @ planes) @ rows))
    unit = size * hidden_size * output_size
    return Bracket(unit * lower, unit * max(lower, upper))


def good_signs(rows: Floats) -> Floats:
    """Return z in {±1}^M with a large ‖Bᵀz‖: the best for few rows, and else a local maximum."""
    if len(rows) <= EXACT_UP_TO:
        return _enumerated_signs(rows)
    planes = np.random.default_rng(0).standard_normal((rows.shape[1], _STARTS))
    return _ascend(rows, rows @ planes)


def weighted_bound(rows: Floats, weights: Floats) -> float:
    """Return √(Σp_j)·‖Diag(p)^−½·B‖, which is at least K for any p > 0, as Σp_j·z_j² ≤ Σp_j."""
    return math.sqrt(weights.sum()) * _spectral_norm(rows / np.sqrt(weights)[:, None])


def singular_vector_bound(hidden: Floats, output: Floats) -> float:
    """Return √(Σ_k λ_k²·‖v ⊙ γ_k‖₁²) ≥ K, from A's singular values λ and left vectors γ."""
    left, values, _ = np.linalg.svd(hidden, full_matrices=False)
    return float(np.linalg.norm(values * (np.abs(output) @ np.abs(left))))


def _spectral_norm(matrix: Floats) -> float:
    tall = matrix if len(matrix) >= matrix.shape[1] else matrix.T
    return math.sqrt(np.linalg.eigvalsh(tall.T @ tall)[-1])


def _enumerated_signs(rows: Floats) -> Floats:
    """A convex function peaks at a corner. Pairing the two halves' sums is one matrix product."""
    half = (len(rows) + 1) // 2
    # z and −z tie, so the first half needs only the corners whose last sign is +1.
    heads, tails = _corners(half)[: 1 << (half - 1)], _corners(len(rows) - half)
    left, right = heads @ rows[:half], tails @ rows[half:]
    squares = 2 * left @ right.T + np.square(left).sum(axis=1)[:, None]
    squares += np.square(right).sum(axis=1)
    head, tail = np.unravel_index(np.argmax(squares), squares.shape)
    return np.concatenate([heads[head], tails[tail]])


def _corners(size: int) -> Floats:
    return np.asarray(1.0 - 2 * (np.arange(1 << size)[:, None] >> np.arange(size) & 1))


def _relax(rows: Floats) -> tuple[float, Floats]:
    """Let each sign be a unit vector Z_j and ascend ‖BᵀZ‖_F. Return an upper bound on K, and Z.

    At the top, p_j = ‖(BBᵀZ)_j‖ are the best weights. They give ‖BᵀZ‖_F, at most √(π/2)·K.
    """
    lengths = np.linalg.norm(rows, axis=1)
    upper = min(weighted_bound(rows, np.ones(len(rows))), weighted_bound(rows, lengths))
    vectors = rows
    if rows.shape[1] > _MOST_COLUMNS:
        vectors = rows @ np.random.default_rng(0).standard_normal((rows.shape[1], _MOST_COLUMNS))
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for iteration in range(1, _MOST_ITERATIONS + 1):
        sums = rows.T @ vectors
        pulls = rows @ sums
        # The best weights are never below ‖B_j‖², and the floor keeps them positive.
        weights = np.maximum(np.sqrt(np.einsum("ja,ja->j", pulls, pulls)), lengths**2)
        vectors = pulls / weights[:, None]
        if iteration.bit_count() == 1:
            upper = min(upper, weighted_bound(rows, weights))
            if upper <= _CLOSE_ENOUGH * np.linalg.norm(sums):
                break
    return upper, vectors


def _ascend(rows: Floats, starts: Floats) -> Floats:
    """Iterate z ← sign(BBᵀz), which never lowers ‖Bᵀz‖, from each column. Return the best z."""
    signs = np.copysign(1.0, starts)
    for _ in range(_MOST_ITERATIONS):
        before, signs = signs, np.copysign(1.0, rows @ (rows.T @ signs))
        if np.array_equal(before, signs):
            break
    return np.asarray(signs[:, np.argmax(np.linalg.norm(rows.T @ signs, axis=0))])


@dataclass(frozen=True)
class SparseExample:
    """Section A.2's sparse network, whose H is below its Total Weight, for a start at w₀ = 0.

    Each of d inputs owns s neurons, with the hidden weights a2/√s on that input and |v_j| = a1.

    Attributes:
        n_features: d.
        neurons_each: s.
        output_size: a1.
        singular_value: a2, which all d singular values of A equal.
        width: M, at least d·s. The other neurons are zero in both layers.
    """

    n_features: int
    neurons_each: int
    output_size: float
    singular_value: float
    width: int
    scaling: float = 0.5

    def network(self) -> TwoLayerNet:
        """Build the network. The output weights alternate in sign, which changes no measure."""
        neurons = np.arange(self._used)
        hidden, output = np.zeros((self.width, self.n_features)), np.zeros(self.width)
        weight = self.singular_value / math.sqrt(self.neurons_each)
        hidden[neurons, neurons // self.neurons_each] = weight
        output[neurons] = self.output_size * (-1.0) ** neurons
        return TwoLayerNet(hidden, output, scaling=self.scaling, trained="both")

    @property
    def squared_hidden_norm(self) -> float:
        """‖A‖_F² = d·a2², where the paper prints d·a2."""
        return self.n_features * self.singular_value**2

    @property
    def output_norm(self) -> float:
        """‖v‖ = a1·√(ds)."""
        return self.output_size * math.sqrt(self._used)

    @property
    def interaction(self) -> float:
        """K = a1·a2·√(ds)."""
        return self.singular_value * self.output_norm

    @property
    def total_weight(self) -> float:
        """M^−c·a1·a2·d·√s."""
        return math.pow(self.width, -self.scaling) * self.interaction * math.sqrt(self.n_features)

    def ratio(self, trace: float, horizon: float) -> float:
        """Return √Tr S·M^−c·H/TW, which is √Tr S·(a2/(a1√s) + √(ηt)/(a2√d) + 1/√d)."""
        hidden = self.singular_value / (self.output_size * math.sqrt(self.neurons_each))
        others = (math.sqrt(horizon) / self.singular_value + 1) / math.sqrt(self.n_features)
        return math.sqrt(trace) * (hidden + others)

    def below_total_weight(self, trace: float, horizon: float) -> bool:
        """Whether Tr S·max(1, ηt) ≤ d/9 and 1 ≤ a2 ≤ a1·√(s/d), which put `ratio` at or below 1."""
        largest = self.output_size * math.sqrt(self.neurons_each / self.n_features)
        short = trace * max(1.0, horizon) <= self.n_features / 9
        return short and 1 <= self.singular_value <= largest

    @property
    def _used(self) -> int:
        return self.n_features * self.neurons_each
