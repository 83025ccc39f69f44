"""What an analysis is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from stablegd.training.neighbours import KFold

# Called with a stage's name, the work done, and the work in all (None if unknown).
StageProgress = Callable[[str, int, int | None], None]

FOLDS = 10
PATIENCE = 300


@dataclass(frozen=True)
class Settings:
    """The options of `stablegd analyse`."""

    width: int = 1024
    scaling: float = 0.5
    activation: str = "tanh"
    loss: str | None = None
    trained: str = "first"
    step_size: float | None = None
    steps: int = 2000
    neighbours: int | Literal["auto", "loo"] = "auto"
    seed: int = 0
    n_jobs: int | None = None

    @property
    def folds(self) -> KFold:
        """The folds for the baselines, and for the network if it is measured by folds."""
        return KFold(FOLDS if isinstance(self.neighbours, str) else self.neighbours, self.seed)
