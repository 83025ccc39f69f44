"""Time a run and its neighbours against plain PyTorch loops, on a GPU if there is one.

Both sides train the same runs on the same batches, and score them at the same steps.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import stablegd as sg
from stablegd.heldout.splitting import make_folds

ROWS, BATCH, EVALUATE_EVERY = 1000, 32, 50
# Float32 and Adam amplify another order of the sums, so the risks agree only roughly.
AGREEMENT = 0.05


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))


def convolutional(regularised: bool) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        norm = [nn.BatchNorm2d(outputs)] if regularised else []
        return [nn.Conv2d(inputs, outputs, 3, padding=1), *norm, nn.ReLU()]

    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2 * regularised), nn.Linear(512, 10)]
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


JOBS: dict[str, tuple[Callable[[], nn.Module], sg.KFold | sg.LeaveOneOut]] = {
    "MLP, 32 left-out rows": (perceptron, sg.LeaveOneOut(range(32))),
    "CNN, 5 folds": (partial(convolutional, False), sg.KFold(5)),
    "CNN with BatchNorm and dropout, 5 folds": (partial(convolutional, True), sg.KFold(5)),
}


def plain_loops(
    start: nn.Module, X: Tensor, y: Tensor, folds: list, algorithm: sg.Algorithm, steps: int
) -> float:
    """Return the last held-out risk. A left-out row is dropped, which is the cheapest way."""
    held_out = 0.0
    for rows in [None, *folds]:
        module, kept = copy.deepcopy(start), np.ones(len(y), bool)
        kept[[] if rows is None else rows] = False
        scored = slice(None) if rows is None else torch.tensor(rows, device=X.device)
        optimizer = algorithm.optimizer(module)
        scheduler = algorithm.scheduler(optimizer)
        for step in range(steps + 1):
            if step % EVALUATE_EVERY == 0 or step == steps:
                with torch.no_grad():
                    loss = nn.functional.cross_entropy(module.eval()(X[scored]), y[scored]).item()
                module.train()
            if step < steps:
                batch = algorithm.batch(step, len(y))
                chosen = torch.from_numpy(batch[kept[batch]]).to(X.device)
                optimizer.zero_grad()
                total = nn.functional.cross_entropy(module(X[chosen]), y[chosen], reduction="sum")
                (total / len(batch)).backward()
                optimizer.step()
                scheduler.step()
        held_out += 0 if rows is None else loss * len(rows)
    return held_out / sum(map(len, folds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    digits, steps = load_digits(), options.steps
    X = torch.tensor(digits.images[:ROWS, None] / 16, dtype=torch.float32, device=options.device)
    y = torch.tensor(digits.target[:ROWS], device=options.device)
    algorithm = sg.Algorithm(
        optimizer=lambda module: torch.optim.AdamW(module.parameters(), 3e-3),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
        batch_size=BATCH,
    )

    def ours(start: nn.Module, scheme: sg.KFold | sg.LeaveOneOut, steps: int) -> float:
        settings = {"algorithm": algorithm, "evaluate_every": EVALUATE_EVERY, "n_jobs": 1}
        model, loss = sg.from_torch(start), nn.CrossEntropyLoss()
        return sg.train(model, X, y, loss, None, steps, scheme, **settings).held_out_risk[-1]

    name = torch.cuda.get_device_name() if options.device == "cuda" else "one core"
    print(f"{ROWS:,} digits, AdamW, batches of {BATCH}, {steps} steps, on {name}\n")
    print(
        "| Job | Plain loops, s | stablegd, s | Speed-up | Held-out risks |\n|---|---|---|---|---|"
    )
    for job, (build, scheme) in JOBS.items():
        torch.manual_seed(0)
        start = build().to(options.device)
        folds = make_folds(scheme, X.double().cpu().numpy(), y.cpu().numpy()).tests
        sides = partial(plain_loops, start, X, y, folds, algorithm), partial(ours, start, scheme)
        times, risks = np.zeros((options.repeats, 2)), [side(20) for side in sides]
        for repeat, side in np.ndindex(times.shape):
            began = time.perf_counter()
            risks[side] = sides[side](steps)
            times[repeat, side] = time.perf_counter() - began
        plain, own = times.min(axis=0)
        both = ", ".join(f"{risk:.4f}" for risk in risks)
        print(f"| {job} | {plain:.2f} | {own:.2f} | {plain / own:.2f} | {both} |")
        if "dropout" not in job and abs(risks[1] / risks[0] - 1) > AGREEMENT:
            sys.exit("The held-out risks differ.")


if __name__ == "__main__":
    main()
