"""The monitor inside the real Lightning, accelerate and Hugging Face Trainer.

They are imported inside the tests, so that only the process that runs one pays for it.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stablegd as sg
from stablegd.monitor import snapshot

MEASURED = ["loss", "largest", "margin", "threshold"]


def assert_same_state(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    assert all(torch.equal(a, b) for a, b in pairs)


def by_hand(module, optimizer, batches, rate, loss=nn.functional.cross_entropy):
    """The last row as a plain Monitor finds it, whose own tests use dense Hessians."""
    optimizer.param_groups[0]["lr"] = optimizer.param_groups[-1]["lr"] = rate
    row = sg.Monitor(module.train(), optimizer, loss, batches).latest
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


@pytest.mark.parametrize(
    ("name", "shift"), [("logs_metrics", 0), ("descends_a_metric", 0), ("reads_its_optimiser", 0.2)]
)
@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_a_step_that_uses_metrics_or_its_optimiser(name, shift, kept_bytes, monkeypatch):
    import lightning_steps as steps

    monkeypatch.setattr(snapshot, "_KEPT_BYTES", kept_bytes)
    monkeypatch.setattr(steps.Regressor, "copies", 0)
    steps.check_measured(getattr(steps, name), shift=shift)
    assert steps.Regressor.copies == 3  # one for each measurement, and one for the checks


def test_a_step_steers_only_a_copy_of_its_optimiser():
    import lightning_steps as steps

    steps.check_measured(steps.steers_its_optimiser)


def test_a_steps_noise_is_the_same_in_every_product(monkeypatch):
    import lightning_steps as steps

    kept = steps.watched(steps.draws_noise)[0].table()
    monkeypatch.setattr(snapshot, "_KEPT_BYTES", 0)
    pd.testing.assert_frame_equal(steps.watched(steps.draws_noise)[0].table(), kept)
    assert kept.largest_converged.all()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("reads_its_data", "the trainer's train_dataloader"),
        ("counts_its_calls", "another loss each time"),
        ("detaches", "not those of its values"),
    ],
)
def test_a_step_that_cannot_be_measured_is_skipped(name, reason):
    import lightning_steps as steps

    steps.check_skipped(getattr(steps, name), reason)


def test_a_tensor_outside_the_module_is_left_as_it_was():
    import lightning_steps as steps

    class Tally:
        total = torch.zeros(())

        def __call__(self, module, outputs, y, loss):
            Tally.total.add_(1)
            return loss

    steps.check_skipped(Tally(), "changes a tensor")
    assert Tally.total == 4  # two fits of two steps


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_lightning_on_two_processes(tmp_path):
    script = Path(__file__).with_name("lightning_steps.py")
    command = [sys.executable, script, (tmp_path / "store").as_uri()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not result.returncode, result.stderr


def bert(kind):
    import transformers

    config = transformers.BertConfig(
        vocab_size=8,
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=4,
        max_position_embeddings=4,
        initializer_range=0.5,
        hidden_dropout_prob=0.1 * (kind == "dropout"),
        attention_probs_dropout_prob=0.1 * (kind == "dropout"),
        is_decoder=kind == "tokens",
        attn_implementation="eager",
    )
    head = "BertLMHeadModel" if kind == "tokens" else "BertForSequenceClassification"
    return getattr(transformers, head)(config)


def training_arguments(folder, **settings):
    import transformers

    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return transformers.TrainingArguments(folder, use_cpu=True, **quiet, **settings)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "rows", "gain"),
    [("summed", 8, 4), ("summed", 6, 3), ("divided", 8, 1), ("function", 8, 1), ("tokens", 8, 1)],
)
def test_the_margin_follows_the_step_that_accumulated_batches_take(kind, rows, gain, tmp_path):
    import transformers

    model, ids = bert(kind).double(), torch.randint(1, 8, (rows, 4))
    # Later rows have fewer targets, so a mean over tokens is no mean over batches.
    padded = ids.masked_fill(torch.arange(4) > 3 - torch.arange(rows)[:, None] // 3, -100)
    labels = padded if kind == "tokens" else torch.arange(rows) % 2
    weights = [weight for weight in model.parameters() if weight.ndim == 1][-3:]
    model.requires_grad_(False)
    for weight in weights:
        weight.requires_grad_()
    if kind == "divided":
        model.accepts_loss_kwargs = False
    elif kind == "tokens":
        model.loss_type = "ForCausalLM"  # or the Trainer counts the first token, which is no target

    def function(outputs, labels, num_items_in_batch):
        total = nn.functional.cross_entropy(outputs.logits, labels, reduction="sum")
        return total / num_items_in_batch

    def gradient():
        loss = model(input_ids=ids, labels=labels).loss
        return torch.cat(torch.autograd.grad(loss, weights, create_graph=True))

    settings = {"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "max_steps": 1}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    trainer = transformers.Trainer(
        model,
        training_arguments(tmp_path, **settings),
        train_dataset=[{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)],
        compute_loss_func=function if kind == "function" else None,
    )
    trainer.add_callback(callback := sg.huggingface_callback(trainer, every=1))
    before, slope = torch.cat(weights).detach(), gradient().detach()
    trainer.train()
    step = before - torch.cat(weights).detach()
    torch.testing.assert_close(step, 0.01 * gain * slope, rtol=1e-4, atol=1e-8)
    dense = [torch.cat(torch.autograd.grad(g, weights, retain_graph=True)) for g in gradient()]
    largest = torch.linalg.eigvalsh(torch.stack(dense))[-1].item()
    assert callback.monitor.latest["margin"] == pytest.approx(0.01 * gain * largest, rel=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_loss_function_is_not_known_to_be_summed(tmp_path):
    import transformers

    arguments = training_arguments(tmp_path, max_steps=1, gradient_accumulation_steps=2)
    rows = [{"input_ids": torch.randint(1, 8, (4,)), "labels": i % 2} for i in range(2)]
    trainer = transformers.Trainer(bert("summed"), arguments, train_dataset=rows)
    trainer.add_callback(sg.huggingface_callback(trainer, loss_function=nn.CrossEntropyLoss()))
    with pytest.warns(sg.MeasurementWarning, match="margin is then too low"):
        trainer.train()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_the_first_process_measures(tmp_path):
    import transformers

    rows = [{"input_ids": torch.randint(1, 8, (4,)), "labels": 0}]
    arguments = training_arguments(tmp_path, max_steps=1)
    trainer = transformers.Trainer(bert("summed"), arguments, train_dataset=rows)
    trainer.is_world_process_zero = lambda: False
    trainer.add_callback(callback := sg.huggingface_callback(trainer, every=1))
    trainer.train()
    assert callback.monitor is None


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_hugging_face_trainer(tmp_path):
    import transformers

    arguments = training_arguments(
        tmp_path,
        max_steps=2,
        learning_rate=0.02,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        logging_steps=1,
    )

    def fit(watched):
        torch.manual_seed(0)
        model = bert("dropout")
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

    def summed(logits, labels):  # as the Trainer does with BERT's two batches
        return 2 * nn.functional.cross_entropy(logits, labels)

    batches = DataLoader(trainer.train_dataset, 8)
    assert last == by_hand(trainer.model, trainer.optimizer, batches, 0.01, summed)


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
