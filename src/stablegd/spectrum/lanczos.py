"""Both ends of a symmetric operator's spectrum, by Lanczos with partial reorthogonalisation.

A network's smallest eigenvalue sits beside a dense cluster near zero, far below a few large ones.
A long basis captures the large ones once and then resolves the cluster as if they were absent.
ARPACK's short restarted basis discards them at each restart, needs one solve for each end, and
judges convergence relative to the eigenvalue, which fails at 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.models.protocol import Operator

_BASIS_BYTES = 256 << 20
_SHORTEST_BASIS, _LONGEST_BASIS = 24, 600
# A random start is nearly an eigenvector of the cluster at zero, until an outlier has grown in it.
_FEWEST_FOR_ONE_END = 16


@dataclass(frozen=True)
class Eigenvalue:
    """A Ritz value λ and its unit vector v. A true eigenvalue is within ‖Av − λv‖ of λ."""

    value: float
    residual: float
    converged: bool
    vector: Floats = field(repr=False, compare=False)


def extreme_eigenvalues(
    operator: Operator,
    size: int,
    *,
    tolerance: float,
    max_products: int,
    seed: int,
    start: Sequence[Floats] = (),
    only_largest: bool = False,
) -> tuple[Eigenvalue, Eigenvalue, int]:
    """Return the smallest and largest eigenvalue, and the number of products used.

    A value has converged when its residual is at most `tolerance` times the operator's norm. Ritz
    values lie inside the spectrum, so neither is a bound on it. Two products beyond
    `max_products` measure the final residuals.

    `start` holds unit vectors thought to lie near the ends, such as those of a similar operator.
    They are added to a standard normal vector with a weight of only 1/√tolerance. With much more,
    an old eigenvector would pass the test of convergence before a new extreme had shown itself.
    At this weight, a new one that is further out by δ adds about δ·√tolerance to the residual, or
    more, so it is unlikely to be overlooked if δ is well above √tolerance times the norm.

    With `only_largest`, the iteration does not wait for the smallest to converge.
    """
    capacity = min(size, int(np.clip(_BASIS_BYTES // (8 * size), _SHORTEST_BASIS, _LONGEST_BASIS)))
    require_memory(
        1.5 * 8 * capacity * size, f"The curvature of {size:,} parameters", "Use a smaller model."
    )
    basis, projected = np.empty((capacity, size)), np.zeros((capacity, capacity))
    generator = np.random.default_rng(seed)
    remainder: Floats = generator.standard_normal(size)
    for guess in start:
        # The sign is chosen so that the two parts cannot cancel.
        remainder += np.copysign(tolerance**-0.5, guess @ remainder) * guess
    drift = _Drift(size, min(1e-8, tolerance / 1000), generator)
    length, used, next_check, norm = float(np.linalg.norm(remainder)), 0, 1, 0.0

    for products in range(1, max_products + 1):
        newest = np.divide(remainder, length, out=basis[used])
        used += 1
        drift.include(newest)
        remainder, overlaps = _orthogonalise(_product(operator, newest), basis[:used], drift)
        projected[used - 1, :used] = overlaps
        length = float(np.linalg.norm(remainder))
        norm = max(norm, float(np.abs(overlaps).max()))
        # The basis of a random start closes only when it holds every distinct eigenvalue.
        closed = used == size or length <= 1e-14 * norm
        if not (closed or used == capacity or products in (next_check, max_products)):
            continue

        next_check = products + max(2, used // 12)
        values, rotation = np.linalg.eigh(projected[:used, :used])
        norm = float(np.abs(values).max())
        worst = length * np.abs(rotation[-1, [-1] if only_largest else [0, -1]]).max()
        too_soon = only_largest and products < _FEWEST_FOR_ONE_END
        if closed or products == max_products or (worst <= tolerance * norm / 2 and not too_soon):
            break
        if used == capacity:
            # A thick restart (Wu & Simon 2000) keeps the Ritz vectors at both ends.
            kept = np.r_[: used // 6, used - used // 3 : used]
            basis[: len(kept)] = rotation[:, kept].T @ basis
            used = len(kept)
            projected[:used, :used] = np.diag(values[kept])
            drift.restart(basis[:used])

    def measured(index: int) -> Eigenvalue:
        vector = rotation[:, index] @ basis[:used]
        vector /= np.linalg.norm(vector)
        residual = float(np.linalg.norm(operator(vector) - values[index] * vector))
        return Eigenvalue(float(values[index]), residual, residual <= tolerance * norm, vector)

    return measured(0), measured(-1), products + 2


def top_eigenvalues(
    operator: Operator,
    ends: tuple[Eigenvalue, Eigenvalue],
    count: int,
    *,
    tolerance: float,
    max_products: int,
    seed: int,
) -> tuple[list[Eigenvalue], int]:
    """Return the `count` largest eigenvalues in falling order, and the number of products used.

    `ends` is what `extreme_eigenvalues` found. One Krylov space holds only one vector of a repeated
    eigenvalue. So each is sought from a new start, with those found so far moved below the
    spectrum. A last Rayleigh-Ritz step measures the residuals against the operator itself.
    """
    smallest, largest = ends
    size, norm = len(largest.vector), max(-smallest.value, largest.value)
    if count > size:
        raise InputError(f"top is {count}, but there are {size} parameters. Use at most that.")
    if not count:
        return [], 0
    require_memory(3 * 8 * count * size, f"Keeping {count:,} eigenvectors", "Lower top.")
    found, below, products = largest.vector[None], smallest.value - (norm or 1.0) / 2, count

    def deflated(vector: Floats) -> Floats:
        overlaps = found @ vector
        product = operator(vector - overlaps @ found)
        return np.asarray(product + (below * overlaps - found @ product) @ found)

    for number in range(1, count):
        _, following, used = extreme_eigenvalues(
            deflated,
            size,
            tolerance=tolerance / 4,  # the residuals of a cluster add up
            max_products=max_products,
            seed=seed + number,
            only_largest=True,
        )
        found, products = np.linalg.qr(np.vstack([found, following.vector]).T).Q.T, products + used
    images = np.array([operator(vector) for vector in found])
    values, rotation = np.linalg.eigh((found @ images.T + images @ found.T) / 2)
    vectors = rotation.T @ found
    residuals = np.linalg.norm(rotation.T @ images - values[:, None] * vectors, axis=1)
    return [
        Eigenvalue(float(value), float(residual), bool(residual <= tolerance * norm), vector)
        for value, residual, vector in zip(values, residuals, vectors, strict=True)
    ][::-1], products


class _Drift:
    """Says when a new vector is no longer orthogonal to the basis, without reading the basis.

    With many parameters, a pass over the basis costs as much as a product. The overlap with a
    random combination of the basis has the size of all the overlaps together, and costs one vector.
    """

    def __init__(self, size: int, limit: float, generator: np.random.Generator) -> None:
        # Two combinations, since one is now and then nearly blind to the drift.
        self._combinations = np.zeros((2, size))
        self._limit, self._generator, self._again = limit, generator, False

    def include(self, vector: Floats) -> None:
        for combination in self._combinations:
            combination += self._generator.standard_normal() * vector

    def restart(self, basis: Floats) -> None:
        self._combinations = self._generator.standard_normal((2, len(basis))) @ basis

    def needs_a_pass(self, vector: Floats) -> bool:
        """Passes come in pairs, as each vector inherits from the two before it."""
        if self._again:
            self._again = False
            return True
        overlap = np.abs(self._combinations @ vector).max()
        self._again = bool(overlap > self._limit * np.linalg.norm(vector))
        return self._again


def _orthogonalise(vector: Floats, basis: Floats, drift: _Drift) -> tuple[Floats, Floats]:
    """Return the part of a vector outside the basis, and its overlaps with the basis.

    Almost all of it lies along the last two vectors. With those gone, one pass over the rest loses
    no accuracy unless it too cancels most of what is left, and then it is repeated.
    """
    overlaps = np.zeros(len(basis))
    overlaps[-2:] = basis[-2:] @ vector
    vector = vector - overlaps[-2:] @ basis[-2:]
    if not drift.needs_a_pass(vector):
        return vector, overlaps
    for _ in range(3):
        before, more = np.linalg.norm(vector), basis @ vector
        vector, overlaps = vector - more @ basis, overlaps + more
        if np.linalg.norm(vector) >= 0.7 * before:
            break
    return vector, overlaps


@np.errstate(over="ignore", invalid="ignore")
def _product(operator: Operator, vector: Floats) -> Floats:
    product = operator(vector)
    if not np.isfinite(np.linalg.norm(product)):
        raise InputError(
            "The Hessian overflows at these parameters. Scale the inputs and the target down."
        )
    return product
