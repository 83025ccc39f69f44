"""One job, written for each contender: a full run and its leave-one-out neighbours.

Every contender returns the full run's last hidden weights, its training risk at every step, and the
held-out risk at every step.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import joblib
import numpy as np
from numpy.typing import NDArray

import stablegd as sg

Array = NDArray[Any]
Answer = tuple[Array, Array, Array]
CORES = joblib.cpu_count()


@dataclass(frozen=True)
class Job:
    """tanh, both layers, the squared loss and float32."""

    rows: int = 800
    inputs: int = 9
    width: int = 256
    left_out: int = 32
    steps: int = 200
    step_size: float = 0.5

    def data(self) -> tuple[sg.TwoLayerNet, Array, Array]:
        generator = np.random.default_rng(0)
        X = generator.standard_normal((self.rows, self.inputs)) / np.sqrt(self.inputs)
        y = np.sin(2 * X @ generator.standard_normal(self.inputs))
        y += 0.1 * generator.standard_normal(self.rows)
        net = sg.TwoLayerNet.random(self.inputs, self.width, trained="both")
        return net, X.astype(np.float32), y.astype(np.float32)

    def arrays(self) -> list[Array]:
        """Return the hidden and output weights, X, y, and a mask of the rows for each run."""
        net, X, y = self.data()
        masks = 1 - np.eye(self.left_out + 1, self.rows, k=-1)
        return [a.astype(np.float32, order="C") for a in (net.hidden.T, net.output, X, y, masks)]


def ours(job: Job) -> Callable[[], Answer]:
    """The public call with its defaults, so it also measures stability, which no peer does."""
    net, X, y = job.data()
    neighbours = sg.LeaveOneOut(np.arange(job.left_out))

    def solve() -> Answer:
        run = sg.train(net, X, y, "squared", job.step_size, job.steps, neighbours, dtype="float32")
        return run.model.hidden, run.train_risk[:-1], run.held_out_risk[:-1]

    return solve


def _answer(hidden: Any, risks: Any, held_out: Any) -> Answer:
    return np.asarray(hidden[0]).T, np.asarray(risks[0]), np.asarray(held_out)[1:].mean(axis=0)


def _each_run(descend: Callable[[Any], Any], masks: Any, threads: bool) -> Answer:
    if not threads:
        return _answer(*zip(*map(descend, masks), strict=True))
    with ThreadPoolExecutor(CORES) as pool:
        return _answer(*zip(*pool.map(descend, masks), strict=True))


def jax_scan(job: Job, *, vmap: bool = False, threads: bool = False) -> Callable[[], Answer]:
    if threads:
        os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    import jax
    import jax.numpy as jnp

    hidden, output, X, y, masks = map(jnp.asarray, job.arrays())

    def risk(weights: Any, mask: Any) -> Any:
        losses = (jnp.tanh(X @ weights[0]) @ weights[1] * job.width**-0.5 - y) ** 2 / 2
        return mask @ losses / job.rows, (1 - mask) @ losses

    def descend(mask: Any) -> Any:
        def step(weights: Any, _: None) -> Any:
            seen, gradient = jax.value_and_grad(risk, has_aux=True)(weights, mask)
            return jax.tree.map(lambda w, g: w - job.step_size * g, weights, gradient), seen

        weights, seen = jax.lax.scan(step, (hidden, output), length=job.steps)
        return weights[0], *seen

    compiled = jax.jit(jax.vmap(descend) if vmap else descend)
    if vmap:
        return lambda: _answer(*compiled(masks))
    return lambda: _each_run(lambda m: jax.block_until_ready(compiled(m)), list(masks), threads)


def torch_loop(job: Job, *, threads: bool = False, by_hand: bool = False) -> Callable[[], Answer]:
    import torch

    torch.set_num_threads(1 if threads else CORES)
    start_hidden, start_output, X, y, masks = map(torch.from_numpy, job.arrays())
    scale = job.width**-0.5

    def with_autograd(mask: Any) -> Any:
        weights = [w.clone().requires_grad_() for w in (start_hidden, start_output)]
        seen = torch.empty(2, job.steps)
        for step in range(job.steps):
            losses = (torch.tanh(X @ weights[0]) @ weights[1] * scale - y) ** 2 / 2
            risk = mask @ losses / job.rows
            gradients = torch.autograd.grad(risk, weights)
            with torch.no_grad():
                seen[0, step], seen[1, step] = risk, (1 - mask) @ losses
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.sub_(gradient, alpha=job.step_size)
        return weights[0].detach().numpy(), *seen.numpy()

    @torch.inference_mode()
    def in_place(mask: Any) -> Any:
        hidden, output = start_hidden.clone(), start_output.clone()
        values, errors = torch.empty(job.rows, job.width), torch.empty(job.steps, job.rows)
        pull = mask * (job.step_size * scale / job.rows)
        for error in errors:
            torch.mm(X, hidden, out=values).tanh_()
            pulls = torch.addmv(y, values, output, beta=-1, alpha=scale, out=error) * pull
            output_move, weighted = pulls @ values, X * pulls[:, None]
            # Σ g·x·(1 − φ²) is split in two, to save a pass over the activations.
            hidden -= (weighted.sum(0)[:, None] - weighted.T @ values.mul_(values)) * output
            output -= output_move
        losses = errors**2 / 2
        return hidden.numpy(), (losses @ mask / job.rows).numpy(), (losses @ (1 - mask)).numpy()

    return lambda: _each_run(in_place if by_hand else with_autograd, masks, threads)


def torch_vmap(job: Job) -> Callable[[], Answer]:
    import torch

    torch.set_num_threads(CORES)
    hidden, output, X, y, masks = map(torch.from_numpy, job.arrays())

    def risk(weights: Any, mask: Any) -> Any:
        losses = (torch.tanh(X @ weights[0]) @ weights[1] * job.width**-0.5 - y) ** 2 / 2
        return mask @ losses / job.rows, (1 - mask) @ losses

    step = torch.func.vmap(torch.func.grad_and_value(risk, has_aux=True))

    def solve() -> Answer:
        weights, seen = [torch.stack([w] * len(masks)) for w in (hidden, output)], []
        for _ in range(job.steps):
            gradients, values = step(weights, masks)
            seen.append(torch.stack(values))
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.sub_(gradient, alpha=job.step_size)
        return _answer(weights[0].numpy(), *torch.stack(seen, dim=2).numpy())

    return solve


CONTENDERS: dict[str, Callable[[Job], Callable[[], Answer]]] = {
    "stablegd": ours,
    "JAX jit + scan": jax_scan,
    "JAX jit + scan, a run per thread": partial(jax_scan, threads=True),
    "JAX jit + scan + vmap": partial(jax_scan, vmap=True),
    "PyTorch loop": torch_loop,
    "PyTorch loop, a run per thread": partial(torch_loop, threads=True),
    "PyTorch loop, a run per thread, gradients written out": partial(
        torch_loop, threads=True, by_hand=True
    ),
    "PyTorch vmap": torch_vmap,
}
