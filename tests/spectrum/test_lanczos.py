"""Warm starts and partial reorthogonalisation, on operators whose spectrum is known."""

import numpy as np
import pytest

from stablegd.spectrum import lanczos


def solve(diagonal, tolerance, seed=0, start=()):
    return lanczos.extreme_eigenvalues(
        lambda vector: diagonal * vector,
        len(diagonal),
        tolerance=tolerance,
        max_products=3000,
        seed=seed,
        start=start,
    )


def like_a_hessian(size, seed):
    """A few large eigenvalues far above a dense cluster around zero."""
    rng = np.random.default_rng(seed)
    return np.r_[np.geomspace(1, 0.01, 20), rng.normal(size=size - 20) / 1000]


@pytest.mark.parametrize("longest_basis", [24, 600])
@pytest.mark.parametrize("tolerance", [1e-4, 1e-7, 1e-12])
@pytest.mark.parametrize("seed", range(3))
def test_the_vectors_are_eigenvectors(seed, tolerance, longest_basis, monkeypatch):
    monkeypatch.setattr(lanczos, "_LONGEST_BASIS", longest_basis)
    diagonal = like_a_hessian(1000, seed)
    *ends, _ = solve(diagonal, tolerance, seed)
    for end, truth in zip(ends, [diagonal.min(), diagonal.max()], strict=True):
        assert end.converged
        assert end.value == pytest.approx(truth, abs=tolerance)
        assert np.linalg.norm(end.vector) == pytest.approx(1)
        assert np.linalg.norm((diagonal - end.value) * end.vector) <= tolerance


def test_skipped_passes_cost_no_products(monkeypatch):
    diagonal = like_a_hessian(2000, 0)
    *_, partial = solve(diagonal, 1e-6)
    monkeypatch.setattr(lanczos._Drift, "needs_a_pass", lambda self, vector: True)
    assert solve(diagonal, 1e-6)[2] == partial


def test_a_warm_start_saves_products():
    diagonal = like_a_hessian(2000, 0)
    smallest, largest, _ = solve(diagonal, 1e-6)
    moved = diagonal * np.random.default_rng(1).uniform(0.99, 1.01, len(diagonal))
    low, high, warm = solve(moved, 1e-6, 1, [smallest.vector, largest.vector])
    assert (low.value, high.value) == pytest.approx((moved.min(), moved.max()), abs=1e-6)
    assert warm < 0.8 * solve(moved, 1e-6, 1)[2]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("new", [-1.2, 1.2])
def test_a_new_extreme_is_found_though_the_old_vectors_are_still_exact(new, seed):
    # The hardest case: with no cluster to resolve, the iteration could stop after three products.
    diagonal = np.zeros(100_000)
    diagonal[:3] = -1, 1, new
    low, high, _ = solve(diagonal, 1e-4, seed, list(np.eye(2, len(diagonal))))
    assert (low.value, high.value) == pytest.approx((diagonal.min(), diagonal.max()), abs=1e-4)
