"""Fine-tune a pretrained text encoder on a few noisy labels, with no validation split.

It needs `pip install transformers`, and downloads a model of 90 MB. The task is to tell which of
three packages a sentence of documentation comes from, so the data are already on your machine.
"""

import argparse
import importlib
import inspect
import time

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import stablegd as sg

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("scipy.stats", "matplotlib.pyplot", "scipy.linalg")


def sentences(package: str, count: int) -> list[str]:
    """Return the first lines of a package's docstrings."""
    members = inspect.getmembers(importlib.import_module(package), callable)
    lines = {(inspect.getdoc(member) or "").split("\n")[0] for _, member in members}
    usable = sorted(line for line in lines if len(line.split()) > 3)
    return list(np.random.default_rng(0).permutation(usable)[:count])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head-only", action="store_true", help="freeze the encoder")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()

    by_class = [sentences(package, 80) for package in PACKAGES]
    labels = np.repeat(range(len(PACKAGES)), list(map(len, by_class)))
    wrong = np.random.default_rng(0).random(len(labels)) < 0.1
    labels[wrong] = (labels[wrong] + 1) % len(PACKAGES)
    texts = [str(text) for texts in by_class for text in texts]
    tokenise = AutoTokenizer.from_pretrained(NAME)
    batch = tokenise(texts, padding=True, truncation=True, max_length=16, return_tensors="pt")

    torch.manual_seed(0)
    module = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(PACKAGES))
    module.train().to("cuda" if torch.cuda.is_available() else "cpu")  # it loads in evaluation mode
    if options.head_only:
        module.bert.eval().requires_grad_(False)  # frozen and without dropout, so computed once
    else:
        module.bert.embeddings.requires_grad_(False)
    rate = 3e-2 if options.head_only else 1e-4
    algorithm = sg.Algorithm(
        optimizer=lambda module: torch.optim.AdamW(module.parameters(), rate),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LinearLR(
            optimizer, 1.0, 0.1, options.steps
        ),
        batch_size=16,
        clip_norm=1.0,
    )

    began = time.perf_counter()
    run = sg.train(
        sg.from_torch(module),
        batch,
        labels,
        torch.nn.CrossEntropyLoss(),
        steps=options.steps,
        neighbours=sg.KFold(3),
        algorithm=algorithm,
        evaluate_every=10,
        checkpoints=[],
    )
    print(f"{len(texts)} sentences, 4 runs, {time.perf_counter() - began:.1f} s\n{run}\n")
    print(run.table().to_string(float_format="{:.3g}".format))
    suspects = run.suspects()
    print(f"\nAUC of the suspects: {roc_auc_score(wrong[suspects.row], suspects.score):.3f}")
    for row in suspects.row[:5]:
        print(f"  labelled {PACKAGES[labels[row]]}: {texts[row]}")


if __name__ == "__main__":
    main()
