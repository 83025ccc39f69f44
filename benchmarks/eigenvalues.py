"""Time both extreme Hessian eigenvalues in stablegd and in curvlinops with SciPy's eigsh.

All work in float64 on the same partly trained network, and must reach the same accuracy: each
residual ‖Hv − λv‖ within `tolerance` times the Hessian's norm. ARPACK's own tolerance is relative
to the eigenvalue, so it is loosened by the reference's |λ| / norm, which a user would not know.
A setting of eigsh is stopped once it has taken longer than the best so far.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter as clock

import numpy as np
import torch
from curvlinops import HessianLinearOperator
from scipy.sparse.linalg import LinearOperator, eigsh
from threadpoolctl import threadpool_limits

import stablegd as sg


@dataclass(frozen=True)
class Answer:
    smallest: float
    largest: float
    residual: float
    products: int
    seconds: float


class Job:
    """A two-layer tanh network, part of the way through fitting a noisy smooth function."""

    def __init__(self, rows: int, inputs: int, width: int) -> None:
        rng = np.random.default_rng(0)
        self.X = rng.standard_normal((rows, inputs)) / np.sqrt(inputs)
        first, second = (self.X @ rng.standard_normal(inputs) for _ in range(2))
        self.y = np.tanh(2 * first) * np.cos(second) + 0.1 * rng.standard_normal(rows)
        start = sg.TwoLayerNet.random(inputs, width, trained="both")
        step_size = 0.5 / sg.curvature(start, self.X, self.y, tolerance=1e-2).largest
        self.run = sg.train(start, self.X, self.y, step_size=step_size, steps=100)
        self.net = self.run.model
        self.module = self.net.to_torch()


def ours(job: Job, model: Callable[[], sg.Model], tolerance: float) -> Answer:
    began = clock()
    found = sg.curvature(model(), job.X, job.y, tolerance=tolerance)
    residual = max(found.smallest_residual, found.largest_residual)
    return Answer(found.smallest, found.largest, residual, found.products, clock() - began)


def theirs(
    job: Job, ends: list[str], ncv: int, tolerance: float, reference: Answer, limit: float = np.inf
) -> Answer:
    """Solve for "BE", or for "SA" and then "LA". The check of the residuals is not timed."""
    began, products = clock(), 0
    data = [(torch.tensor(job.X), torch.tensor(job.y))]
    parameters = list(job.module.parameters())
    hessian = HessianLinearOperator(
        job.module, torch.nn.MSELoss(), parameters, data, check_deterministic=False
    ).to_scipy(np.dtype("float64"))

    def product(vector: np.ndarray) -> np.ndarray:
        nonlocal products
        if clock() - began > limit:
            raise TimeoutError(products)
        products += 1
        return hessian @ vector / 2  # MSELoss has no ½

    operator = LinearOperator(hessian.shape, product, dtype=np.float64)
    start, pairs = np.random.default_rng(0).standard_normal(hessian.shape[0]), []
    for which in ends:
        # The largest eigenvalue stands alone, so a short basis finds it soonest.
        size, basis = (reference.largest, 8) if which == "LA" else (reference.smallest, ncv)
        relative = tolerance * norm(reference) / abs(size)
        values, vectors = eigsh(
            operator, 2 if which == "BE" else 1, which=which, ncv=basis, tol=relative, v0=start
        )
        pairs += zip(values, vectors.T, strict=True)
    seconds = clock() - began
    residual = max(np.linalg.norm(hessian @ v / 2 - value * v) for value, v in pairs)
    return Answer(pairs[0][0], pairs[1][0], residual, products, seconds)


def norm(answer: Answer) -> float:
    return max(-answer.smallest, answer.largest)


def compare(job: Job, tolerance: float, bases: list[int]) -> bool:
    """Print the table, and return whether every answer is within the tolerance."""
    reference = ours(job, lambda: job.net, tolerance / 1e4)
    print(
        f"{job.net.parameters.size:,} parameters, {len(job.X):,} rows, float64, "
        f"{torch.get_num_threads()} threads. Training took the risk from "
        f"{job.run.train_risk[0]:.3f} to {job.run.train_risk[-1]:.3f}. The eigenvalues are "
        f"{reference.smallest:.6g} and {reference.largest:.6g}. Errors and residuals are fractions "
        f"of the norm, and the tolerance is {tolerance:g}.\n"
    )
    answers, stopped, best = {}, {}, np.inf
    # NumPy's idle threads would take cores from PyTorch's, and slow curvlinops down.
    with threadpool_limits(1, user_api="blas"):
        theirs(job, ["LA", "LA"], 8, 1.0, reference)  # PyTorch's first call loads much of it
        for name, ends in [("two solves", ["SA", "LA"]), ("both ends at once", ["BE"])]:
            for ncv in bases:
                label = f"curvlinops, {name}, ncv={ncv}"
                try:
                    answers[label] = theirs(job, ends, ncv, tolerance, reference, best)
                    best = min(best, answers[label].seconds)
                except TimeoutError as products:
                    stopped[label] = f"over {best:.2f}, so stopped | | over {products}"
    answers = {
        "stablegd, built-in network": ours(job, lambda: job.net, tolerance),
        "stablegd, from_torch": ours(job, lambda: sg.from_torch(job.module), tolerance),
        **answers,
    }
    agree = True
    print("| Contender | Seconds | Speed over curvlinops' best | Products | Error | Residual |")
    print("|---|---|---|---|---|---|")
    for name, answer in answers.items():
        errors = answer.smallest - reference.smallest, answer.largest - reference.largest
        error, residual = np.abs(errors).max() / norm(reference), answer.residual / norm(reference)
        agree &= bool(error <= tolerance and residual <= tolerance)
        print(
            f"| {name} | {answer.seconds:.2f} | {best / answer.seconds:.2f} | {answer.products} "
            f"| {error:.0e} | {residual:.0e} |"
        )
    for name, progress in stopped.items():
        print(f"| {name} | {progress} | | |")
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--inputs", type=int, default=100)
    parser.add_argument("--width", type=int, default=1000)
    parser.add_argument("--tolerance", type=float, default=1e-6)
    parser.add_argument("--ncv", type=int, nargs="+", default=[160, 200, 80, 40])
    options = parser.parse_args()
    job = Job(options.rows, options.inputs, options.width)
    if not compare(job, options.tolerance, options.ncv):
        sys.exit("An answer is outside the tolerance.")


if __name__ == "__main__":
    main()
