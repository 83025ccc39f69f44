"""Lightning steps that do more than compute a loss. Run it to check some on two processes."""

import os
import sys
import warnings
from datetime import timedelta

import lightning
import pytest
import torch
import torchmetrics
from torch import distributed, nn
from torch.utils.data import DataLoader

import stablegd as sg

RATE = 0.1


class Regressor(lightning.LightningModule):
    copies = 0

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.network = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double()
        self.error = torchmetrics.MeanSquaredError().set_dtype(torch.float64)
        self.shared = torchmetrics.MeanSquaredError(dist_sync_on_step=True)
        self.register_buffer("calls", torch.zeros(()))

    def __setstate__(self, state):
        Regressor.copies += 1
        super().__setstate__(state)

    def training_step(self, batch, number):
        outputs, y = self.network(batch[0]), batch[1]
        return self.step(self, outputs, y, nn.functional.mse_loss(outputs, y))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), RATE)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, self.factor)]

    def factor(self, epoch):
        return 1.0


def logs_metrics(module, outputs, y, loss):
    module.error.update(outputs, y)
    module.log("error", module.error)
    module.log("so far", module.error.compute() + module.shared(outputs, y), sync_dist=True)
    return loss


def descends_a_metric(module, outputs, y, loss):
    return module.error(outputs, y)


def reads_its_optimiser(module, outputs, y, loss):
    (group,) = module.optimizers().optimizer.param_groups
    module.log("rate", module.lr_schedulers().get_last_lr()[0] + module.trainer.max_epochs)
    return loss + group["lr"] * sum(weight.square().sum() for weight in group["params"])


def steers_its_optimiser(module, outputs, y, loss):
    module.optimizers().param_groups[0]["lr"] *= 0.5
    module.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
    return loss


def draws_noise(module, outputs, y, loss):
    return loss + (outputs * torch.randn_like(outputs)).square().mean()


def reads_its_data(module, outputs, y, loss):
    return loss / len(module.trainer.train_dataloader)


def counts_its_calls(module, outputs, y, loss):
    return loss * module.calls.add_(1).item()


def detaches(module, outputs, y, loss):
    return loss * loss.detach()


def descends_a_shared_metric(module, outputs, y, loss):
    return loss + module.shared(outputs, y)


def reduces(module, outputs, y, loss):
    distributed.all_reduce(total := loss.detach().clone())
    module.calls += total
    return loss


def waits(module, outputs, y, loss):
    distributed.barrier()
    return loss


def fit(step, *callbacks, devices=1):
    torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
    module = Regressor(step)
    batches = [tuple(torch.randn(4, 3, dtype=torch.float64).split([2, 1], 1)) for _ in range(2)]
    lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=1,
        use_distributed_sampler=False,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, DataLoader(batches, None))
    return module, batches


def state_of(module):
    metrics = [x for metric in (module.error, module.shared) for x in metric.metric_state.values()]
    rate = module.trainer.optimizers[0].param_groups[0]["lr"]
    return [*module.state_dict().values(), *metrics, torch.tensor(rate), torch.get_rng_state()]


def watched(step, devices=1):
    """Check that training is unchanged. Return the monitor, its warnings and the dense spectrum."""
    callback = sg.lightning_callback(every=2, tolerance=1e-8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plain = state_of(fit(step, devices=devices)[0])
        module, batches = fit(step, callback, devices=devices)
    assert all(torch.equal(a, b) for a, b in zip(plain, state_of(module), strict=True))
    X, y = map(torch.cat, zip(*batches, strict=True))

    def risk(w):
        hidden = (X @ w[:6].view(3, 2).T + w[6:9]).tanh()
        return (hidden @ w[9:12] + w[12] - y[:, 0]).square().mean()

    vector = nn.utils.parameters_to_vector(module.parameters()).detach()
    spectrum = torch.linalg.eigvalsh(torch.autograd.functional.hessian(risk, vector)).numpy()
    said = [str(each.message) for each in caught if each.category is sg.MeasurementWarning]
    return callback.monitor, said, spectrum


def check_measured(step, devices=1, shift=0.0):
    monitor, said, spectrum = watched(step, devices)
    assert not said, said
    if monitor is not None:
        ends = monitor.latest["smallest"], monitor.latest["largest"]
        assert ends == pytest.approx(spectrum[[0, -1]] + shift, rel=1e-6)


def check_skipped(step, reason, devices=1):
    monitor, said, _ = watched(step, devices)
    if monitor is not None:
        assert [reason in text for text in said] == [True, True], said
        assert monitor.table().largest.isna().all()


def check_two_processes(rank, store):
    os.environ["LOCAL_RANK"] = str(rank)  # so Lightning starts no processes of its own
    distributed.init_process_group("gloo", store, timedelta(seconds=60), 2, rank)
    check_measured(logs_metrics, 2)
    check_measured(descends_a_metric, 2)
    check_skipped(descends_a_shared_metric, "summed over processes", 2)
    check_skipped(reduces, "needs the other processes", 2)
    check_skipped(waits, "needs the other processes", 2)


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.start_processes(check_two_processes, sys.argv[1:], 2, start_method="fork")
