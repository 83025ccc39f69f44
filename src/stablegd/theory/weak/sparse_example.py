"""The sparse network of Richards & Rabbat (2021), Section A.2, whose H is below its Total Weight.

Each of d inputs owns s neurons, with the hidden weights a2/√s on that input and |v_j| = a1.
"""

import math
from dataclasses import dataclass

import numpy as np

from stablegd.base.errors import InputError
from stablegd.models.two_layer import TwoLayerNet


@dataclass(frozen=True)
class SparseExample:
    """The example and its closed forms, for a start at w₀ = 0.

    Attributes:
        n_features: d.
        neurons_each: s.
        output_size: a1.
        singular_value: a2, which all d singular values of A equal.
        width: M, at least d·s. The other neurons are zero in both layers.
    """

    n_features: int
    neurons_each: int
    output_size: float
    singular_value: float
    width: int
    scaling: float = 0.5

    def __post_init__(self) -> None:
        if self.width < self._used:
            raise InputError(
                f"The width is {self.width}, but the example has {self._used} neurons that are not "
                "zero. Use at least that width."
            )

    def network(self) -> TwoLayerNet:
        """Build the network. The output weights alternate in sign, which changes no measure."""
        neurons = np.arange(self._used)
        hidden, output = np.zeros((self.width, self.n_features)), np.zeros(self.width)
        weight = self.singular_value / math.sqrt(self.neurons_each)
        hidden[neurons, neurons // self.neurons_each] = weight
        output[neurons] = self.output_size * (-1.0) ** neurons
        return TwoLayerNet(hidden, output, scaling=self.scaling, trained="both")

    @property
    def squared_hidden_norm(self) -> float:
        """‖A‖_F² = d·a2², where the paper prints d·a2."""
        return self.n_features * self.singular_value**2

    @property
    def output_norm(self) -> float:
        """‖v‖ = a1·√(ds)."""
        return self.output_size * math.sqrt(self._used)

    @property
    def interaction(self) -> float:
        """K = a1·a2·√(ds)."""
        return self.singular_value * self.output_norm

    @property
    def total_weight(self) -> float:
        """M^−c·a1·a2·d·√s."""
        return math.pow(self.width, -self.scaling) * self.interaction * math.sqrt(self.n_features)

    def ratio(self, trace: float, horizon: float) -> float:
        """Return √Tr S·M^−c·H/TW, which is √Tr S·(a2/(a1√s) + √(ηt)/(a2√d) + 1/√d)."""
        hidden = self.singular_value / (self.output_size * math.sqrt(self.neurons_each))
        others = (math.sqrt(horizon) / self.singular_value + 1) / math.sqrt(self.n_features)
        return math.sqrt(trace) * (hidden + others)

    def below_total_weight(self, trace: float, horizon: float) -> bool:
        """Whether Tr S·max(1, ηt) ≤ d/9 and 1 ≤ a2 ≤ a1·√(s/d), which put `ratio` at or below 1."""
        largest = self.output_size * math.sqrt(self.neurons_each / self.n_features)
        short = trace * max(1.0, horizon) <= self.n_features / 9
        return short and 1 <= self.singular_value <= largest

    @property
    def _used(self) -> int:
        return self.n_features * self.neurons_each
