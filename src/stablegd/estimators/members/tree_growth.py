"""The compiled loop that grows trees. It is apart so that predicting need not load Numba."""

import math
from typing import Any

import numpy as np
from numba import uintp
from numba.extending import register_jitable

from stablegd.base.compiled import compiled

# A tree sees this share of the rows. At each level it tries about half of the inputs, up to a
# limit, and this share of their thresholds.
_ROW_SHARE, _MOST_INPUTS, _THRESHOLD_SHARE = 0.8, 24, 0.3
_STATES = 2**31


@register_jitable  # type: ignore[untyped-decorator]
def _draw(state: int) -> int:
    """A linear congruential generator, whose state is shared with no other thread or user."""
    return (state * 1103515245 + 12345) & (_STATES - 1)


@compiled
def grow_trees(
    bins: Any,
    counts: Any,
    targets: Any,
    weights: Any,
    outputs: Any,
    gains: Any,
    inputs: Any,
    cuts: Any,
    leaves: Any,
    loss: int,
    rate: float,
    penalty: float,
    state: int,
    classes: int | None,
) -> None:
    """Fill `inputs`, `cuts` and `leaves` with new trees, and add them to `outputs` (n, k).

    A leaf with summed negative gradient G and curvature H takes the step G/(H + penalty), and a
    split is worth the rise in Σ‖G‖²/(H + penalty). Inputs that have gained much lately, by `gains`
    (d,), are tried more often. `counts` (d,) are the inputs' numbers of thresholds, and `loss` is
    a place in `trees.LOSSES`. `classes` is k, or None for 1, which is then compiled as a constant.
    """
    (d, n), width, k = bins.shape, leaves.shape[1], 1 if classes is None else classes
    # Each row, node and bin has k slopes and then a curvature. Unsigned indices need no test.
    stride, most = uintp(k + 1), 0
    for j in range(d):
        most = max(most, counts[j])  # counts.max() takes half a second to compile
    slopes, sums = np.empty((n, k + 1)), np.empty((2 * width, k + 1))
    histogram, left = np.empty(width * (most + 1) * (k + 1)), np.empty(k + 1)
    rows, node, offsets = np.empty(n, uintp), np.empty(n, uintp), np.empty(n, uintp)
    tried, merged = np.empty(most + 1, np.int64), np.empty(most + 1, uintp)
    best, chances = np.empty(width), np.empty(d)

    for tree in range(len(leaves)):
        size = 0
        for c in range(k + 1):
            sums[0, c] = 0
        for i in range(n):
            node[i], state = 0, _draw(state)
            if weights[i] == 0 or state > _ROW_SHARE * _STATES:
                continue
            curvature = 1.0
            if loss == 0:
                slopes[size, 0] = targets[i, 0] - outputs[i, 0]
            elif loss == 1:
                chance = 1 / (1 + math.exp(-outputs[i, 0]))
                slopes[size, 0], curvature = (targets[i, 0] + 1) / 2 - chance, chance * (1 - chance)
            elif loss == 2:
                top, total, curvature = outputs[i, 0], 0.0, 0.0
                for c in range(k):
                    top = max(top, outputs[i, c])
                for c in range(k):
                    slopes[size, c] = math.exp(outputs[i, c] - top)
                    total += slopes[size, c]
                for c in range(k):
                    chance = slopes[size, c] / total
                    slopes[size, c] = targets[i, c] - chance
                    curvature += chance * (1 - chance) / 2
            else:
                # Capped, or one wrong target would widen the spread around it and hide itself.
                slopes[size, 0] = min(targets[i, 0] * math.exp(-outputs[i, 0]), 5.0) - 1
            slopes[size, k] = curvature
            for c in range(k + 1):
                slopes[size, c] *= weights[i]
                sums[0, c] += slopes[size, c]
            rows[size], size = i, size + 1

        mean, total = 1e-300, 0.0
        for j in range(d):
            mean += gains[j] / d
        for j in range(d):
            chances[j] = (gains[j] / mean + 0.1) ** 0.7 if counts[j] else 0.0
            total += chances[j]
            gains[j] *= 0.98
        share = min(_MOST_INPUTS, d / 2 + 1) / max(total, 1e-300)

        first = 0
        while first + 1 < width:
            nodes = first + 1
            for a in range(first, first + nodes):
                best[a] = 0
                for c in range(k + 1):
                    sums[2 * a + 1, c], sums[2 * a + 2, c] = sums[a, c], 0
            for at in range(size):
                offsets[at] = (node[rows[at]] - uintp(first)) * stride
            for j in range(d):
                state = _draw(state)
                if state >= share * chances[j] * _STATES:
                    continue
                # The bins between two thresholds that are tried count as one.
                count, span = 0, nodes * (k + 1)
                for b in range(counts[j] + 1):
                    merged[b], tried[count], state = count * span, b, _draw(state)
                    chosen = (counts[j] == 1) | (state < _THRESHOLD_SHARE * _STATES)
                    count += chosen & (b < counts[j])
                for place in range((count + 1) * span):
                    histogram[place] = 0
                for at in range(size if count else 0):
                    cell = offsets[at] + merged[bins[j, rows[at]]]
                    for c in range(k + 1):
                        histogram[cell + uintp(c)] += slopes[at, c]
                for a in range(first, first + nodes):
                    whole, before = sums[a, k], 0.0
                    for c in range(k):
                        before += sums[a, c] ** 2 / (whole + penalty)
                    for c in range(k + 1):
                        left[c] = 0
                    for b in range(count):
                        for c in range(k + 1):
                            left[c] += histogram[uintp(b * span + (a - first) * (k + 1) + c)]
                        low, high = 0.0, 0.0
                        for c in range(k):
                            low, high = low + left[c] ** 2, high + (sums[a, c] - left[c]) ** 2
                        gain = low / (left[k] + penalty) + high / (whole - left[k] + penalty)
                        # Rounding must not decide between splits that part the same rows.
                        better = gain - before > best[a] + 1e-9 * gain
                        if better and min(left[k], whole - left[k]) >= 0.01 * penalty:
                            best[a], inputs[tree, a], cuts[tree, a] = gain - before, j, tried[b]
                            for c in range(k + 1):
                                sums[2 * a + 1, c] = left[c]
                                sums[2 * a + 2, c] = sums[a, c] - left[c]
            for a in range(first, first + nodes):
                gains[inputs[tree, a]] += best[a]
            for i in range(n):
                above = bins[uintp(inputs[tree, node[i]]), i] > cuts[tree, node[i]]
                node[i] = uintp(2) * node[i] + uintp(1 + above)
            first += nodes

        for a in range(width):
            for c in range(k):
                leaves[tree, a, c] = rate * sums[first + a, c] / (sums[first + a, k] + penalty)
        for i in range(n):
            for c in range(k):
                outputs[i, c] += leaves[tree, node[i] - uintp(first), c]
