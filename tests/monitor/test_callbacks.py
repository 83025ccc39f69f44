"""The monitor inside the real Lightning, accelerate and Hugging Face Trainer.

They are imported inside the tests, so that only the process that runs one pays for it.
"""

import pickle
import subprocess
import sys

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stablegd as sg

MEASURED = ["loss", "largest", "margin", "threshold"]


def assert_same_state(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    assert all(torch.equal(a, b) for a, b in pairs)


def by_hand(module, optimizer, batches, rate):
    """The last row as a plain Monitor finds it, whose own tests use dense Hessians."""
    optimizer.param_groups[0]["lr"] = optimizer.param_groups[-1]["lr"] = rate
    row = sg.Monitor(module.train(), optimizer, nn.CrossEntropyLoss(), batches).latest
    return pytest.approx([row[name] for name in MEASURED], rel=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning(tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 2)
            self.network = nn.Sequential(*layers)

        def training_step(self, batch, number):
            loss = nn.functional.cross_entropy(self.network(batch["image"]), batch["class"])
            self.log("loss", loss + self.current_epoch)
            return {"loss": loss}

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.04)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def fit(*callbacks):
        torch.manual_seed(0)
        module, rows = Classifier(), [{"image": torch.randn(3), "class": i % 2} for i in range(16)]
        logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            accumulate_grad_batches=2,
            callbacks=list(callbacks),
            logger=logger,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, loader := DataLoader(rows, 8))
        return module, trainer, loader

    callback = pickle.loads(pickle.dumps(sg.lightning_callback(every=2)))
    module, trainer, loader = fit(callback)
    assert_same_state(module, fit()[0])
    logged = pd.read_csv(f"{trainer.logger.log_dir}/metrics.csv")
    assert logged["step"].tolist() == [0, 2]
    assert logged["curvature/learning_rate"].tolist() == [0.04, 0.02]
    batches = [(batch["image"], batch["class"]) for batch in loader]
    last = [logged[f"curvature/{name}"].iloc[-1] for name in MEASURED]
    assert last == by_hand(module.network, trainer.optimizers[0], batches, 0.02)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_hugging_face_trainer(tmp_path):
    import transformers

    config = transformers.BertConfig(
        vocab_size=8,
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=4,
        max_position_embeddings=4,
        initializer_range=0.5,
    )
    arguments = transformers.TrainingArguments(
        tmp_path,
        use_cpu=True,
        max_steps=2,
        learning_rate=0.02,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )

    def fit(watched):
        torch.manual_seed(0)
        model = transformers.BertForSequenceClassification(config)
        rows = [{"input_ids": torch.randint(1, 8, (4,)), "labels": i % 2} for i in range(8)]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        if watched:
            trainer.add_callback(sg.huggingface_callback(trainer, every=2))
        trainer.train()
        return trainer

    trainer = fit(True)
    assert_same_state(trainer.model, fit(False).model)
    history = trainer.state.log_history
    assert [line["step"] for line in history if "loss" in line] == [1, 2]
    lines = [line for line in history if "curvature/largest" in line]
    assert [(line["step"], line["curvature/learning_rate"]) for line in lines] == [
        (0, 0.02),
        (2, 0.01),
    ]
    last = [lines[-1][f"curvature/{name}"] for name in MEASURED]
    assert last == by_hand(
        trainer.model, trainer.optimizer, DataLoader(trainer.train_dataset, 8), 0.01
    )


@pytest.mark.parametrize(("kind", "threshold"), [(torch.optim.SGD, 2), (torch.optim.Adam, 38)])
def test_an_optimiser_and_a_loader_that_accelerate_wraps(kind, threshold):
    from accelerate import Accelerator

    module, X = nn.Linear(2, 2), torch.eye(2)
    module, optimizer, loader = Accelerator(cpu=True).prepare(
        module, kind(module.parameters()), DataLoader(TensorDataset(X, X), 2, shuffle=True)
    )
    row = sg.Monitor(module, optimizer, nn.MSELoss(), loader).latest
    assert (row["threshold"], row["largest"]) == pytest.approx((threshold, 1.5))


def test_no_framework_is_imported_until_it_is_used():
    code = "import sys, stablegd; stablegd.lightning_callback; print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"lightning", "transformers", "torch"} & set(result.stdout.split())
    with pytest.raises(sg.InputError, match="Build the Trainer first"):
        sg.huggingface_callback(50)
