"""What Ctrl-C raises in `train`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from stablegd.training.run import Run


class Interrupted(KeyboardInterrupt):
    """Training was stopped by Ctrl-C. The message says where, and whether it was saved.

    Attributes:
        step: The steps that every run had taken.
    """

    def __init__(self, message: str, step: int, assemble: Callable[[], Run[Any]]) -> None:
        super().__init__(message)
        self.step, self._assemble = step, assemble

    @cached_property
    def run(self) -> Run[Any]:
        """The Run so far. Its best step is replayed on first use, so as not to delay the stop."""
        return self._assemble()

    def __reduce__(self) -> tuple[Any, ...]:
        # From a worker process, only the fact of the interruption goes back.
        return KeyboardInterrupt, self.args
