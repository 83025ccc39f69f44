"""The errors that a user can cause. Each message names the cause and the remedy."""


class InputError(ValueError):
    """The data or the settings cannot be used as given."""


class DivergenceError(InputError):
    """Descent blew up, because its step was too large.

    Attributes:
        step: The first step at which a run had diverged.
        safe_step_size: A step size to try instead.
    """

    def __init__(self, step: int, safe_step_size: float) -> None:
        super().__init__(step, safe_step_size)
        self.step = step
        self.safe_step_size = safe_step_size

    def __str__(self) -> str:
        return (
            f"Descent diverged at step {self.step}: the step size is too large for this data. "
            f"Use a smaller one (a safe step size is {self.safe_step_size:.3g}), "
            "or scale the inputs and the target down."
        )


class TooLargeError(InputError, MemoryError):
    """The job would not fit in memory, so it was not started."""
