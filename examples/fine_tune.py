"""Fine-tune a pretrained text encoder on a few noisy labels, with no validation split.

It needs `pip install transformers accelerate peft`, and downloads a model of 90 MB. The task is to
tell which of three packages a sentence of documentation comes from, so the data are at hand.
"""

import argparse
import importlib
import inspect
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import peft
import torch
import transformers as hf
from sklearn.metrics import roc_auc_score

import stablegd as sg

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("scipy.stats", "matplotlib.pyplot", "scipy.linalg")


def sentences(package: str, count: int) -> list[str]:
    """Return the first lines of a package's docstrings."""
    members = inspect.getmembers(importlib.import_module(package), callable)
    lines = {(inspect.getdoc(member) or "").split("\n")[0] for _, member in members}
    usable = sorted(line for line in lines if len(line.split()) > 3)
    return list(np.random.default_rng(0).permutation(usable)[:count])


def fit(texts: list[str], labels: np.ndarray, record: Callable[[Any], bool]) -> Any:
    """LoRA under the Trainer, as you would write it anyway, but for the one callback."""
    tokenise = hf.AutoTokenizer.from_pretrained(NAME)
    model = hf.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(PACKAGES))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", lora_alpha=32))

    @torch.no_grad()
    def predict(texts: list[str]) -> torch.Tensor:
        batch = tokenise(texts, padding=True, truncation=True, return_tensors="pt")
        return model.eval()(**batch.to(model.device)).logits.softmax(1)

    class Record(hf.TrainerCallback):
        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= record(predict)

    pairs = zip(texts, labels.tolist(), strict=True)
    rows = [{**tokenise(text, truncation=True), "label": label} for text, label in pairs]
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder, num_train_epochs=4, learning_rate=3e-3, save_strategy="no"
        )
        collate = hf.DataCollatorWithPadding(tokenise)
        hf.Trainer(model, settings, collate, rows, callbacks=[Record()]).train()
    return predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-labels", action="store_true", help="to see it report chance")
    options, rng = parser.parse_args(), np.random.default_rng(0)

    by_class = [sentences(package, 80) for package in PACKAGES]
    texts = [str(text) for texts in by_class for text in texts]
    true = np.repeat(range(len(PACKAGES)), list(map(len, by_class)))
    labels = (true + (rng.random(len(true)) < 0.1)) % len(PACKAGES)
    labels = rng.permutation(labels) if options.random_labels else labels

    began = time.perf_counter()
    held = sg.cross_fit(fit, texts, labels, sg.KFold(3))
    print(f"{len(texts)} sentences, 4 fits, {time.perf_counter() - began:.0f} s\n{held}\n")
    print(held.table().to_string(float_format="{:.3g}".format))
    suspects = held.suspects()
    auc = roc_auc_score((labels != true)[suspects.row], suspects.score)
    print(f"\nAUC of the suspects: {auc:.3f}")
    for row in suspects.row[:5]:
        print(f"  labelled {PACKAGES[labels[row]]}: {texts[row]}")


if __name__ == "__main__":
    main()
