"""Charts that a page draws itself, as SVG. They stretch to any width, and their text does not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats

# Paths are drawn on a square of this many units.
_SIDE = 1000
_MARGIN = 0.04
_MOST_TICKS = 5
# A path has one opacity, so dots are dealt among several, and crowds then look darker.
_LAYERS, _MOST_DOTS = 8, 4000
_SUFFIXES = ((1e9, "bn"), (1e6, "M"), (1e3, "k"))


@dataclass(frozen=True)
class Axis:
    """A range of values, with ticks as (value, text). "steps" is logarithmic, but takes 0."""

    label: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    scale: Literal["linear", "log", "steps"] = "linear"

    @classmethod
    def over(cls, label: str, values: ArrayLike, *, percent: bool = False) -> Self:
        """Return a linear axis that holds the values, with ticks at round numbers."""
        low, high = float(np.min(values)), float(np.max(values))
        size = max(abs(low), abs(high))
        if high / 2 - low / 2 <= 1e-12 * size:
            low, high = low - (size / 100 or 1), high + (size / 100 or 1)
        least = high / _MOST_TICKS - low / _MOST_TICKS
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * m for m in (1, 2, 5, 10) if unit * m >= least * (1 - 1e-9))
        slack = _MARGIN * least * _MOST_TICKS / step
        counts = range(math.ceil(low / step - slack), math.floor(high / step + slack) + 1)
        ticks = [tick for count in counts if math.isfinite(tick := count * step)]
        texts = [
            _tick_text(100 * t, 100 * step) + "%" if percent else _tick_text(t, step) for t in ticks
        ]
        return cls(label, low, high, list(zip(ticks, texts, strict=True)))

    @classmethod
    def logarithmic(cls, label: str, low: float, high: float) -> Self:
        """Return an axis between two positive values, with ticks at powers of 10 if it has two."""
        powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
        ticks = [10.0**power for power in powers[:: 1 + len(powers) // 8]]
        if len(ticks) < 2:
            ticks = [tick for tick, _ in cls.over(label, [low, high]).ticks if tick >= low]
        return cls(label, low, high, [(tick, f"{tick:g}") for tick in ticks], "log")

    @classmethod
    def steps(cls, last: int, first: int = 0) -> Self:
        """Return a logarithmic axis of step numbers."""
        powers = (10**power for power in range(len(str(last))))
        ticks = [(step, f"{step:,}") for step in (0, *powers) if step >= first]
        return cls("step", first, max(2, last), ticks, "steps")

    def place(self, values: ArrayLike) -> Floats:
        """Return how far along the axis each value lies, from 0 to 1."""
        low, high, at = (self._scaled(v) / 2 for v in (self.low, self.high, values))
        return np.asarray(_MARGIN + (1 - 2 * _MARGIN) * ((at - low) / (high - low)))

    def _scaled(self, values: ArrayLike) -> Floats:
        numbers = np.asarray(values, dtype=float)
        if self.scale == "linear":
            return numbers
        least = 0.5 if self.scale == "steps" else self.low / 10
        return np.asarray(np.log(np.maximum(numbers, least)))


@dataclass(frozen=True)
class Mark:
    """Something drawn: its CSS classes, any text in the legend, its SVG paths, and (x, y)."""

    style: str
    label: str
    paths: list[str]
    points: tuple[ArrayLike, ArrayLike] = ((), ())


class Chart:
    """Two axes and the marks between them, for the macro in chart.html, or for `as_figure`."""

    def __init__(self, title: str, across: Axis, up: Axis) -> None:
        self.title, self.across, self.up = title, across, up
        self.marks: list[Mark] = []

    def line(self, x: ArrayLike, y: ArrayLike, style: str, label: str = "") -> None:
        """Join the points. The line breaks wherever y is NaN."""
        known, path = ~np.isnan(y), ""
        points = self._points(np.asarray(x)[known], np.asarray(y)[known])
        for piece in np.split(points, np.flatnonzero(np.diff(np.flatnonzero(known)) > 1) + 1):
            if len(piece):
                moved = np.r_[True, np.diff(piece, axis=0).any(axis=1)]
                path += "M" + "L".join(f"{a} {b}" for a, b in piece[moved].tolist())
        self.marks.append(Mark(f"line {style}", label, [path], (x, y)))

    def shade_above(self, y: float, label: str) -> None:
        if (height := self._points([self.across.low], [y])[0, 1]) > 0:
            self.marks.append(Mark("shade", label, [f"M0 0H{_SIDE}V{height}H0z"]))

    def dots(self, x: ArrayLike, y: ArrayLike, style: str, label: str = "") -> None:
        points = self._points(x, y)
        layers = [points[first::_LAYERS] for first in range(min(_LAYERS, len(points)))]
        if len(points) > _MOST_DOTS:
            layers = [np.unique(layer // 8 * 8 + 4, axis=0) for layer in layers]
        paths = ["".join(f"M{a} {b}h0" for a, b in layer.tolist()) for layer in layers]
        self.marks.append(Mark(f"dots {style}", label, paths, (x, y)))

    def ranges(self, x: ArrayLike, low: ArrayLike, high: ArrayLike, style: str, label: str) -> None:
        ends = zip(self._points(x, low).tolist(), self._points(x, high).tolist(), strict=True)
        path = "".join(f"M{a} {b}V{top}" for (a, b), (_, top) in ends)
        self.marks.append(Mark(f"line {style}", label, [path]))

    def _points(self, x: ArrayLike, y: ArrayLike) -> np.ndarray:
        places = np.column_stack([self.across.place(x), 1 - self.up.place(y)])
        return np.asarray(np.rint(_SIDE * np.clip(places, -1, 2)), dtype=int)


def _tick_text(value: float, step: float) -> str:
    if value == 0:
        return "0"
    if not 1e-4 <= step < 1e12:
        return f"{value:.{max(1, math.ceil(math.log10(abs(value) / step)) + 1)}g}"
    for size, suffix in _SUFFIXES:
        if step >= size:
            return f"{value / size:,.0f}{suffix}"
    # Years take no comma.
    comma = "," if abs(value) >= 1e4 else ""
    return f"{value:{comma}.{max(0, -math.floor(math.log10(step) + 1e-9))}f}"
