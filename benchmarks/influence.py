"""Set `influence` beside dattri's methods on the same runs, and measure `error_bound` on digits.

The truth is real leave-one-out refits, by plain PyTorch loops on the same batches.
"""

import argparse
import copy
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import stablegd as sg

ROWS, TESTS, REFITS, STEPS, BATCH = 600, 8, 60, 150, 32
LOSS = nn.CrossEntropyLoss()
OPTIMIZERS = {
    "SGD": lambda module: torch.optim.SGD(module.parameters(), 0.02, momentum=0.9),
    "SGD at 0.05": lambda module: torch.optim.SGD(module.parameters(), 0.05, momentum=0.9),
    "AdamW": lambda module: torch.optim.AdamW(module.parameters(), 3e-3),
}
# Called before each step with the module, the step and its rows.
Watcher = Callable[[nn.Module, int, np.ndarray], None]


def digits() -> tuple[Tensor, Tensor]:
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return torch.tensor(pixels[order] / 16).float(), torch.tensor(labels[order])


def perceptron(activation: type[nn.Module], width: int = 64) -> nn.Module:
    torch.manual_seed(0)
    hidden = nn.Linear(64, width), activation(), nn.Linear(width, width), activation()
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def plain_loop(
    run: sg.Run, without: int | None = None, watch: Watcher | None = None, module: Any = None
) -> nn.Module:
    module, X, y = module or run.start.module, *(part[:ROWS] for part in DIGITS)
    optimizer = run.algorithm.optimizer(module)
    for step in range(run.steps):
        batch = run.algorithm.batch(step, ROWS)
        rows = batch[batch != without]
        if watch:
            watch(module, step, rows)
        optimizer.zero_grad()
        (LOSS(module(X[rows]), y[rows]) * (len(rows) / len(batch))).backward()
        optimizer.step()
    return module


def dattri_methods(run: sg.Run, tests: TensorDataset) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Yield each method at several settings. A call returns scores (rows, tests)."""
    from dattri.algorithm import influence_function as classic
    from dattri.algorithm.dvemb import DVEmbAttributor
    from dattri.algorithm.tracin import TracInAttributor
    from dattri.task import AttributionTask

    X, y = (part[:ROWS] for part in DIGITS)
    loaders = DataLoader(TensorDataset(X, y), ROWS), DataLoader(tests, TESTS)

    def task(module: nn.Module, checkpoints: Any = None) -> Any:
        def loss(parameters: Any, data: Any) -> Tensor:
            return LOSS(torch.func.functional_call(module, parameters, data[0]), data[1])

        return AttributionTask(loss, module, checkpoints or module.state_dict())

    def at_the_end(kind: Any, **options: Any) -> Tensor:
        attributor = kind(task(run.model.module), **options)
        attributor.cache(loaders[0])
        return attributor.attribute(*loaders)

    def tracin() -> Tensor:
        kept = []
        watch = lambda m, step, _: step % 15 or kept.append(copy.deepcopy(m.state_dict()))  # noqa: E731
        module = plain_loop(run, watch=watch)
        return TracInAttributor(task(module, kept), torch.ones(len(kept)), False).attribute(
            *loaders
        )

    def embedding(rate: float) -> Tensor:
        attributor, per_epoch = (
            DVEmbAttributor(task(module := run.start.module), 1024),
            -(-ROWS // BATCH),
        )

        def watch(_: nn.Module, step: int, rows: np.ndarray) -> None:
            attributor.cache_gradients(
                step // per_epoch, (X[rows], y[rows]), torch.tensor(rows), rate
            )

        plain_loop(run, watch=watch, module=module)
        attributor.cache(memory_saving=False)
        return attributor.attribute(loaders[1])

    yield "TracIn", tracin
    for damping in (0.003, 0.03, 0.3):
        kind = classic.IFAttributorCG
        yield (
            f"CG, damping {damping}",
            partial(at_the_end, kind, regularization=damping, max_iter=30),
        )
        kind = classic.IFAttributorEKFAC
        yield f"EK-FAC, damping {damping}", partial(at_the_end, kind, damping=damping)
        kind = classic.IFAttributorDataInf
        yield f"DataInf, damping {damping}", partial(at_the_end, kind, regularization=damping)
    for rate in (0.005, 0.05, 0.2):
        yield f"DVEmb, rate {rate}", partial(embedding, rate)


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    seconds = []
    for _ in range(repeats):
        began, result = time.perf_counter(), work()
        seconds.append(time.perf_counter() - began)
    return result, min(seconds)


def trained(
    activation: type[nn.Module], optimizer: str, width: int = 64, batch: int = BATCH
) -> sg.Run:
    algorithm = sg.Algorithm(OPTIMIZERS[optimizer], batch_size=batch)
    model, (X, y) = sg.from_torch(perceptron(activation, width)), (part[:ROWS] for part in DIGITS)
    return sg.train(model, X, y, LOSS, steps=STEPS, algorithm=algorithm, evaluate_every=STEPS)


def accuracy(with_peer: bool) -> None:
    print(
        "| Run | Ours | Seconds | Audit: top, random | Trusted | dattri's best | Seconds | Which |"
    )
    print("|---" * 8 + "|")
    X, y = (part[-TESTS:] for part in DIGITS)
    rows = np.random.default_rng(1).choice(ROWS, REFITS, replace=False)
    for optimizer, activation in [
        *((name, nn.GELU) for name in OPTIMIZERS),
        ("SGD at 0.05", nn.ReLU),
    ]:
        run = trained(activation, optimizer)
        outputs = (plain_loop(run, row)(X).detach() for row in (None, *rows))
        whole, *refits = (nn.functional.cross_entropy(f, y, reduction="none") for f in outputs)
        truth = (torch.stack(refits) - whole).numpy()

        def correlation(scores: Any, truth: np.ndarray = truth) -> float:
            pairs = zip(np.asarray(scores)[rows].T, truth.T, strict=True)
            return float(np.mean([np.corrcoef(pair)[0, 1] for pair in pairs]))

        found, seconds = timed(partial(sg.influence, run, X, y, audit=0), 2)
        audited, peers = sg.influence(run, X, y), [(np.nan, np.nan, "")]
        for name, method in dattri_methods(run, TensorDataset(X, y)) if with_peer else ():
            try:
                scores, took = timed(method)
            except ValueError as error:  # DVEmb refuses a rate at which it blows up
                print(f"{name}: {error}", file=sys.stderr)
                continue
            print(f"{name}: {correlation(scores.detach()):.2f} in {took:.1f} s", file=sys.stderr)
            peers.append((correlation(scores.detach()), took, name))
        best = max(peers, key=lambda peer: np.nan_to_num(peer[0], nan=-2))
        ours = f"{correlation(found.scores.T):.2f} | {seconds:.1f}"
        audit = f"{audited.top_correlation:.2f}, {audited.random_correlation:.2f}"
        print(
            f"| {optimizer}, {activation.__name__} | {ours} | {audit} | {audited.trusted} "
            f"| {best[0]:.2f} | {best[1]:.1f} | {best[2]} |",
            flush=True,
        )


def cost() -> None:
    print("\n| Run | A plain loop, s | One test row, in loops | Each of 32 rows, in loops |")
    print("|---" * 4 + "|")
    for optimizer, width, batch in [("SGD", 64, BATCH), ("AdamW", 64, BATCH), ("AdamW", 256, 128)]:
        run = trained(nn.GELU, optimizer, width, batch)
        loop = timed(partial(plain_loop, run), 5)[1]
        one, many = (
            timed(partial(sg.influence, run, *(part[-m:] for part in DIGITS), audit=0), repeats)[1]
            / m
            for m, repeats in [(1, 3), (32, 1)]
        )
        name = f"{optimizer}, width {width}, batches of {batch}"
        print(f"| {name} | {loop:.3f} | {one / loop:.1f} | {many / loop:.1f} |", flush=True)


def bound_of(labels: Tensor, seed: int) -> tuple[float, ...]:
    torch.manual_seed(seed)
    X, n = DIGITS[0], 1400
    block = lambda d: (nn.Linear(d, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2))  # noqa: E731
    run = sg.train(
        sg.from_torch(nn.Sequential(*block(64), *block(128), nn.Linear(128, 10))),
        X[:n],
        labels[:n],
        LOSS,
        steps=800,
        algorithm=sg.Algorithm(OPTIMIZERS["AdamW"], batch_size=64, seed=seed),
        neighbours=sg.KFold(5, seed),
        evaluate_every=40,
    )
    bounds = sg.error_bound(run), sg.error_bound(run, unlabelled=X[n:])
    assert all(bound.applies for bound in bounds)
    wrong = [bound.model.predict(X[n:]).argmax(axis=1) != labels[n:].numpy() for bound in bounds]
    return bounds[0].value, wrong[0].mean(), bounds[1].value, wrong[1].mean()


def bound() -> None:
    print("\n| Labels | Bound on the first neighbour | Its test error | On the full model | Its |")
    print("|---" * 5 + "|")
    y = DIGITS[1]
    for name, labels, seeds in (("true", y, 5), ("random", torch.randint(10, y.shape), 1)):
        cells = np.mean([bound_of(labels, seed) for seed in range(seeds)], axis=0)
        print(f"| {name} | " + " | ".join(f"{cell:.1%}" for cell in cells) + " |")


DIGITS = digits()

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-dattri", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cost()
    bound()
    print()
    accuracy(not options.without_dattri)
