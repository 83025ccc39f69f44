"""The monitor inside Lightning and the Hugging Face Trainer. Neither is imported until it is used.

Each callback is a class here joined to its framework's base class, at the time of the call.
"""

from __future__ import annotations

import copy
import importlib
import inspect
import math
import sys
import warnings
import weakref
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from stablegd.base.errors import InputError, MeasurementWarning
from stablegd.monitor.monitor import Monitor

if TYPE_CHECKING:
    from torch import Tensor

_SUMMED = (
    "For some models the Trainer sums its losses over accumulated batches and processes. The "
    "margin is then too low, unless loss_function is multiplied by their number."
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
    return _joined(LightningMonitor, package, "Callback", {"every": every, **options})


def huggingface_callback(trainer: Any, every: int = 50, **options: Any) -> Any:
    """Return a Hugging Face Trainer callback that runs a `Monitor`, and logs each measurement.

    It measures the trainer's own `compute_loss` on a private copy of the model, summed or averaged
    over accumulated batches as the Trainer does. `trainer.log` gets each column as
    `curvature/<name>`.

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
    options["every"] = every
    callback = _joined(HuggingFaceMonitor, "transformers", "TrainerCallback", options)
    callback.trainer = trainer
    return callback


def _joined(ours: type, package: str, base: str, options: dict[str, Any]) -> Any:
    try:
        inspect.signature(Monitor).bind(None, None, **options)
    except TypeError as error:
        raise InputError(f"These are not options of Monitor: {error}.") from error
    try:
        theirs = getattr(importlib.import_module(package), base)
    except ImportError as error:
        name = package.partition(".")[0]
        raise ImportError(f"This needs {name}. Install it with: pip install {name}") from error
    fields = {"_options": options, "_origin": (ours, package, base, options)}
    return type(ours.__name__, (ours, theirs), fields)()


class _Callback:
    _options: dict[str, Any]
    _origin: tuple[Any, ...]
    monitor: Monitor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _joined, self._origin  # Lightning pickles its callbacks to spawn workers.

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
        loss = StepLoss(partial(_training_step, trainer), partial(map, prepare))
        settings = {"loss_function": loss, "loader": trainer.train_dataloader, "first_step": step}
        log(self._start(module, optimizer, **settings), step)
        self._hook = optimizer.register_step_post_hook(after_step)

    def on_train_end(self, *_: object) -> None:
        if self._hook is not None:
            self._hook.remove()

    on_exception = on_train_end


class _TrainerView:
    """What a copy's step sees of the trainer: its numbers, and copies of its optimisers."""

    logger, loggers = None, ()

    def __init__(self, trainer: Any, memo: dict[int, Any]) -> None:
        self._trainer, self._memo = trainer, memo

    def __getattr__(self, name: str) -> Any:
        if name in ("optimizers", "lr_scheduler_configs"):
            return copy.deepcopy(getattr(self._trainer, name), self._memo)
        # Even to read the logged metrics would change them.
        if "metrics" not in name and isinstance(x := getattr(self._trainer, name), Real | None):
            return x
        raise AttributeError(f"A measurement cannot use the trainer's {name}.")

    def optimizer(self, use_pl_optimizer: bool = True) -> Any:
        optimizer = self.optimizers[0]
        optimizer.optimizer = weakref.proxy(optimizer)  # as Lightning's wrapper has
        return optimizer


def _training_step(trainer: Any, module: Any, batch: Any) -> Tensor:
    """Run a copy's step, which can read how far training is, but cannot log or steer it."""
    original = trainer.lightning_module
    memo = dict(zip(map(id, original.parameters()), module.parameters(), strict=True))
    view = _TrainerView(trainer, memo | {id(original): weakref.proxy(module)})
    for layer in filter(lambda layer: "_trainer" in vars(layer), module.modules()):
        vars(layer).update(dict.fromkeys(["log", "log_dict", "print"], _ignore))
        vars(layer).update(_trainer=view, optimizers=view.optimizer)
    numbered = len(inspect.signature(module.training_step).parameters) > 1
    result = module.training_step(batch, 0) if numbered else module.training_step(batch)
    loss: Tensor = result["loss"] if isinstance(result, Mapping) else result
    return loss


def _ignore(*arguments: object, **options: object) -> None:
    pass


class HuggingFaceMonitor(_Callback):
    trainer: Any
    _row: dict[str, float] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        from stablegd.monitor.probe import StepLoss

        self._batches = args.gradient_accumulation_steps
        if not state.is_world_process_zero:
            return
        if "loss_function" in self._options and self._batches * args.world_size > 1:
            warnings.warn(_SUMMED, MeasurementWarning, 2)
        loss = StepLoss(self._descended, self._prepare)
        loader, step = parts["train_dataloader"], state.global_step
        settings = {"loss_function": loss, "loader": loader, "first_step": step}
        self._log(self._start(parts["model"], parts["optimizer"], **settings), control)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """This comes once for all accumulated batches, and before the scheduler's step."""
        self._batches = getattr(self.trainer, "current_gradient_accumulation_steps", self._batches)
        self._row = None if self.monitor is None else self.monitor.step()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._row is not None:
            self._log(_metrics(self._row), control)

    def _log(self, metrics: dict[str, float], control: Any) -> None:
        due = control.should_log  # logging clears it, which would drop the trainer's own line
        self.trainer.log(metrics)
        control.should_log = due

    def _prepare(self, batches: list[Any]) -> list[tuple[Any, Any]]:
        """Pair each batch with its share of the targets, as counted over all processes."""
        from stablegd.monitor.probe import row_count

        private, args = self._private(), self.trainer.args
        private.accelerator.gather = lambda count: count * args.world_size
        _, items = private.get_batch_samples(iter(batches), len(batches), args.device)
        # The copy gets a whole batch, where DataParallel gives a part to each GPU.
        rows = sum(map(row_count, batches)) / max(1, args.n_gpu)
        shares = [None if items is None else items * row_count(x) / rows for x in batches]
        return list(zip(map(private._prepare_inputs, batches), shares, strict=True))

    def _descended(self, module: Any, batch: tuple[Any, Any]) -> Tensor:
        """Return the loss whose gradient a step would take, if all its batches were like this one.

        Whether they are summed or averaged depends on the model, the loss and the version. So the
        Trainer's own step is run, up to its backward pass.
        """
        from transformers import Trainer

        losses: list[Tensor] = []
        (inputs, items), private, count = batch, self._private(), self._batches
        private.model = private.model_wrapped = module
        private.optimizer, private.current_gradient_accumulation_steps = None, count
        private.accelerator.backward = lambda loss, **_: losses.append(loss)
        private.log = module.train = _ignore
        Trainer.training_step(private, module, inputs, None if items is None else items * count)
        return losses[0] * float(count / private.accelerator.gradient_accumulation_steps)

    def _private(self) -> Any:
        private = copy.copy(self.trainer)
        private.accelerator = copy.copy(private.accelerator)
        return private


def _metrics(row: Mapping[str, float]) -> dict[str, float]:
    """Leave out what could not be measured, since NaN is not valid JSON."""
    measured = {name: float(value) for name, value in row.items() if math.isfinite(value)}
    return {f"curvature/{name}": value for name, value in measured.items() if name != "step"}
