"""`cross_fit` around users' own loops: its cost, its error on random labels, and its suspects."""

import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback
from real_training import convolutional
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import stablegd as sg

ROWS, EPOCHS, FOLDS = 1000, 12, 5
LOSS = nn.functional.cross_entropy
Record = Callable[[Any], bool]


def with_mixup(X: Tensor, y: Tensor, record: Record) -> nn.Module:
    """Shifts, noise, mixup and a sampler that evens out the classes."""
    module = convolutional(regularised=True)
    optimiser = torch.optim.AdamW(module.parameters(), 3e-3)
    sampler = WeightedRandomSampler(1 / y.bincount()[y], len(y))
    for _ in range(EPOCHS):
        for images, labels in DataLoader(TensorDataset(X, y), 32, sampler=sampler):
            shifted = images.roll(int(torch.randint(-1, 2, ())), 3) + torch.randn_like(images) / 20
            share, other = np.random.beta(0.2, 0.2), torch.randperm(len(labels))  # noqa: NPY002
            logits = module(share * shifted + (1 - share) * shifted[other])
            optimiser.zero_grad()
            (share * LOSS(logits, labels) + (1 - share) * LOSS(logits, labels[other])).backward()
            optimiser.step()
        if record(module):
            break
    return module


class Digits(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = convolutional(regularised=True)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return LOSS(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


def with_lightning(X: Tensor, y: Tensor, record: Record) -> nn.Module:
    def epoch_ended(trainer: lightning.Trainer, module: Digits) -> None:
        trainer.should_stop = record(module.net)

    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "logger"), False)
    callback, module = LambdaCallback(on_train_epoch_end=epoch_ended), Digits()
    trainer = lightning.Trainer(
        max_epochs=EPOCHS, callbacks=callback, enable_model_summary=False, **quiet
    )
    trainer.fit(module, DataLoader(TensorDataset(X, y), 32, shuffle=True))
    return module.net


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    digits, rng = load_digits(), np.random.default_rng(0)
    X, y = torch.tensor(digits.images[:ROWS, None] / 16).float(), torch.tensor(digits.target[:ROWS])
    wrong = rng.permutation(ROWS) < ROWS / 10
    noisy = (y + torch.tensor(wrong * rng.integers(1, 10, ROWS))) % 10
    print(f"| Training | Time over {FOLDS + 1} plain loops | AUC of the suspects | Random labels |")
    print("|---|---|---|---|")
    for fit in (with_mixup, with_lightning):
        chance = sg.cross_fit(fit, X, torch.tensor(rng.integers(0, 10, ROWS))).score
        began = time.process_time()
        fit(X, noisy, lambda _: False)
        plain, began = time.process_time() - began, time.process_time()
        suspects = sg.cross_fit(fit, X, noisy, sg.KFold(FOLDS)).suspects()
        ratio = (time.process_time() - began) / (FOLDS + 1) / plain
        auc = roc_auc_score(wrong[suspects["row"]], suspects["score"])
        print(f"| {fit.__name__} | {ratio:.2f} | {auc:.3f} | {chance.error:.1%} wrong |")


if __name__ == "__main__":
    main()
