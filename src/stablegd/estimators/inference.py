"""The part of a fit that predicts new rows. It holds no training row."""

from collections.abc import Mapping
from dataclasses import dataclass

from stablegd.base.arrays import Floats
from stablegd.base.errors import Notice
from stablegd.estimators.encoding.encoder import Encoded, Encoder
from stablegd.estimators.predictor import Function, SearchResult
from stablegd.heldout.conformal import Scores
from stablegd.heldout.result import HeldOut
from stablegd.heldout.target import Target


@dataclass(frozen=True, eq=False)
class InferenceModel:
    """What predictions, intervals and sets need, with the measured error.

    Attributes:
        target: Of no rows: only the loss, and the scale or the classes.
        function: The model of all rows.
        spread: As in `Fitted`, like `measured` and `seed`.
        scores: The held-out |y − f|/σ, or for each class −ln of the probability that its rows got.
        limits: The least and the greatest output that a number's intervals reach.
        shares: Each class's share of the training weight.
        held_out: From a file without rows, it has only its score.
    """

    encoder: Encoder
    target: Target
    function: Function
    spread: Function | None
    scores: tuple[Scores, ...]
    limits: tuple[float | None, float | None]
    shares: Floats
    measured: Mapping[str, float] | None
    seed: int
    search: SearchResult
    held_out: HeldOut
    notices: list[Notice]

    def predict(self, rows: Encoded) -> Floats:
        """Return outputs (n, k), on the scale of the loss."""
        return self.function.predict_given(rows.inputs, rows.given)

    @property
    def rarest_class(self) -> int:
        """Its place among the classes. Of equally rare ones it is the last, such as 1 or yes."""
        return len(self.shares) - 1 - int(self.shares[::-1].argmin())
