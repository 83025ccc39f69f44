"""The monitor inside Lightning and the Hugging Face Trainer. Neither is imported until it is used.

Each callback is a class here joined to its framework's base class, at the time of the call.
"""

from __future__ import annotations

import copy
import importlib
import inspect
import math
import sys
from collections.abc import Mapping
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from stablegd.base.errors import InputError
from stablegd.monitor.monitor import Monitor

if TYPE_CHECKING:
    from torch import Tensor

# What a training step may read of Lightning's trainer
_PROGRESS = (
    "current_epoch",
    "global_step",
    "max_epochs",
    "max_steps",
    "num_training_batches",
    "accumulate_grad_batches",
    "global_rank",
    "local_rank",
    "world_size",
    "is_global_zero",
)


def lightning_callback(every: int = 50, **options: Any) -> Any:
    """Return a Lightning callback that runs a `Monitor`, and logs each measurement.

    It measures the loss that `training_step` returns, on a private copy of the module whose `log`
    does nothing. The trainer's loggers get each column as `curvature/<name>`.

    Args:
        every: The number of optimiser steps between measurements.
        **options: `Monitor`'s keyword arguments. `loader` replaces the training loader, and
            `loss_function` replaces `training_step`, for batches of (inputs, targets).

    Returns:
        One of `Trainer(callbacks=[...])`. Its `monitor` is None until training starts, and stays so
        in all but the first process.
    """
    older = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    package = "pytorch_lightning" if older else "lightning.pytorch"
    return _joined(LightningMonitor, package, "Callback")(every, options)


def huggingface_callback(trainer: Any, every: int = 50, **options: Any) -> Any:
    """Return a Hugging Face Trainer callback that runs a `Monitor`, and logs each measurement.

    It measures the trainer's own `compute_loss`, on a private copy of the model. `trainer.log` gets
    each column as `curvature/<name>`.

    Args:
        trainer: The `transformers.Trainer`, since a callback is not told its loss.
        every: The number of optimiser steps between measurements.
        **options: `Monitor`'s keyword arguments. `loader` replaces the training loader, and
            `loss_function` replaces `compute_loss`, as a function of (logits, labels).

    Returns:
        The argument for `trainer.add_callback`. Its `monitor` is None until training starts, and
        stays so in all but the first process.
    """
    if not hasattr(trainer, "compute_loss"):
        raise InputError(
            f"trainer is a {type(trainer).__name__}. Build the Trainer first, and then call "
            "trainer.add_callback(huggingface_callback(trainer))."
        )
    callback = _joined(HuggingFaceMonitor, "transformers", "TrainerCallback")(every, options)
    callback.trainer = trainer
    return callback


@cache
def _joined(ours: type, package: str, base: str) -> Any:
    try:
        theirs = getattr(importlib.import_module(package), base)
    except ImportError as error:
        name = package.partition(".")[0]
        raise ImportError(f"This needs {name}. Install it with: pip install {name}") from error
    return type(ours.__name__, (ours, theirs), {"_origin": (ours, package, base)})


def _blank(*origin: Any) -> object:
    return object.__new__(_joined(*origin))


class _Callback:
    _origin: tuple[type, str, str]

    def __init__(self, every: int, options: dict[str, Any]) -> None:
        try:
            inspect.signature(Monitor).bind(None, None, every=every, **options)
        except TypeError as error:
            raise InputError(f"These are not options of Monitor: {error}.") from error
        self._options = {"every": every, **options}
        self.monitor: Monitor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Lightning pickles its callbacks to spawn workers.
        return _blank, self._origin, {"_options": self._options, "monitor": None}

    def _start(self, module: Any, optimizer: Any, **defaults: Any) -> dict[str, float]:
        self.monitor = Monitor(module, optimizer, **defaults | self._options)
        return _metrics(self.monitor.latest)


class LightningMonitor(_Callback):
    _hook: Any = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        from stablegd.monitor.probe import StepLoss
        from stablegd.monitor.update import unwrapped

        if not module.automatic_optimization and "loss_function" not in self._options:
            raise InputError(
                "With manual optimisation, training_step takes steps of its own, so it cannot be "
                "measured. Pass loss_function."
            )
        if len(trainer.optimizers) != 1:
            raise InputError(
                f"The module has {len(trainer.optimizers)} optimisers. Give each a Monitor of its "
                "own, and call its step in training_step."
            )
        if not trainer.is_global_zero:
            return

        def prepare(batch: Any) -> Any:
            batch = trainer.precision_plugin.convert_input(batch)
            batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
            return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

        def log(metrics: dict[str, float], step: int) -> None:
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step)

        def after_step(*_: object) -> None:
            # A hook of the optimiser comes once for all accumulated batches, before the scheduler.
            if self.monitor is not None and (row := self.monitor.step()) is not None:
                log(_metrics(row), int(row["step"]))

        optimizer, step = unwrapped(trainer.optimizers[0]), trainer.global_step
        loss = StepLoss(partial(_training_step, trainer), prepare)
        settings = {"loss_function": loss, "loader": trainer.train_dataloader, "first_step": step}
        log(self._start(module, optimizer, **settings), step)
        self._hook = optimizer.register_step_post_hook(after_step)

    def on_train_end(self, *_: object) -> None:
        if self._hook is not None:
            self._hook.remove()

    def on_exception(self, *_: object) -> None:
        self.on_train_end()


def _training_step(trainer: Any, module: Any, batch: Any) -> Tensor:
    """Run a copy's step, which can read how far training is, but cannot log or steer it."""
    progress = {name: getattr(trainer, name) for name in _PROGRESS}
    stand_in = SimpleNamespace(**progress, logger=None, loggers=[])
    vars(module).update(_trainer=stand_in, log=_ignore, log_dict=_ignore)
    numbered = len(inspect.signature(module.training_step).parameters) > 1
    try:
        result = module.training_step(batch, 0) if numbered else module.training_step(batch)
    except AttributeError as error:
        raise InputError(
            f"training_step cannot run apart from its trainer ({error}). Pass loss_function."
        ) from error
    loss: Tensor = result["loss"] if isinstance(result, Mapping) else result
    return loss


def _ignore(*arguments: object, **options: object) -> None:
    pass


class HuggingFaceMonitor(_Callback):
    trainer: Any
    _row: dict[str, float] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        from stablegd.monitor.probe import StepLoss

        if not state.is_world_process_zero:
            return
        loss = StepLoss(partial(_compute_loss, self.trainer), self.trainer._prepare_inputs)
        loader, step = parts["train_dataloader"], state.global_step
        settings = {"loss_function": loss, "loader": loader, "first_step": step}
        self._log(self._start(parts["model"], parts["optimizer"], **settings), control)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """This comes once for all accumulated batches, and before the scheduler's step."""
        self._row = None if self.monitor is None else self.monitor.step()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._row is not None:
            self._log(_metrics(self._row), control)

    def _log(self, metrics: dict[str, float], control: Any) -> None:
        due = control.should_log  # logging clears it, which would drop the trainer's own line
        self.trainer.log(metrics)
        control.should_log = due


def _compute_loss(trainer: Any, module: Any, batch: Any) -> Tensor:
    private = copy.copy(trainer)
    private.model = private.model_wrapped = module
    loss: Tensor = private.compute_loss(module, batch)
    return loss


def _metrics(row: Mapping[str, float]) -> dict[str, float]:
    """Leave out what could not be measured, since NaN is not valid JSON."""
    measured = {name: float(value) for name, value in row.items() if math.isfinite(value)}
    return {f"curvature/{name}": value for name, value in measured.items() if name != "step"}
