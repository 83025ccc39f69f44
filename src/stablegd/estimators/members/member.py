"""What the blend asks of a member, and what a member gives back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stablegd.estimators.predictor import CrossFitted, SearchResult
from stablegd.estimators.training_set import TrainingSet

# A member is hopeless at this many times the least risk so far.
HOPELESS = 1.4


@dataclass(frozen=True)
class Context:
    """What a member needs besides the data.

    Attributes:
        progress: Called with the work done, and the work in all.
        to_beat: The least held-out risk of the members so far. One that cannot come near may stop.
        is_hopeless: Says so of a member from its first few folds, if there is one to compare with.
    """

    seed: int
    n_jobs: int | None = None
    progress: Callable[[int, int], None] = lambda done, total: None
    checkpoint_folder: Path | None = None
    to_beat: float = math.inf
    is_hopeless: Callable[[CrossFitted], bool] | None = None


@dataclass(frozen=True)
class Fit:
    """A member's models, and for a network its risks by step."""

    models: CrossFitted
    history: SearchResult | None = None


class Member(Protocol):
    """A way to learn the target. Whatever it learns from targets is learnt again in each fold."""

    @property
    def name(self) -> str:
        """What `members_` and the report call it."""

    def fit(self, data: TrainingSet, context: Context) -> Fit | None:
        """Fit all rows and each fold's, or return None if its first folds show it is hopeless."""
