"""The compiled loop that grows trees. It is apart so that predicting need not load Numba."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from stablegd.base.compiled import compiled

# A tree sees this share of the rows. At each level it tries about half of the inputs, up to a
# limit, and this share of their thresholds.
_ROW_SHARE, _MOST_INPUTS, _THRESHOLD_SHARE = 0.8, 24, 0.3


@register_jitable  # type: ignore[untyped-decorator]
def _draw(state: int) -> int:
    """Lehmer's generator, so that no state is shared with other threads or with the user."""
    return (state * 48271 + 1) % 2147483647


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
) -> None:
    """Fill `inputs`, `cuts` and `leaves` with new trees, and add them to `outputs` (n, k).

    A leaf with summed negative gradient G and curvature H takes the step G/(H + penalty), and a
    split is worth the rise in Σ‖G‖²/(H + penalty). Inputs that have gained much lately, by `gains`
    (d,), are tried more often. `counts` (d,) are the inputs' numbers of thresholds, and `loss` is
    a place in `trees.LOSSES`.
    """
    (d, n), k, width = bins.shape, targets.shape[1], leaves.shape[1]
    # The last of k + 1 numbers is the curvature.
    slopes, sums = np.empty((n, k + 1)), np.empty((2 * width, k + 1))
    most = 0
    for j in range(d):
        most = max(most, counts[j])  # counts.max() takes half a second to compile
    histogram, left = np.empty((width // 2, most + 1, k + 1)), np.empty(k + 1)
    rows, node = np.empty(n, np.int64), np.empty(n, np.int64)
    best, chances = np.empty(width), np.empty(d)

    for tree in range(len(leaves)):
        size = 0
        for i in range(n):
            node[i], state = 0, _draw(state)
            if weights[i] == 0 or state > _ROW_SHARE * 2147483647:
                continue
            f, y, g, curvature = outputs[i], targets[i], slopes[size], 1.0
            if loss == 0:
                g[0] = y[0] - f[0]
            elif loss == 1:
                chance = 1 / (1 + math.exp(-f[0]))
                g[0], curvature = (y[0] + 1) / 2 - chance, chance * (1 - chance)
            elif loss == 2:
                top, total, curvature = f[0], 0.0, 0.0
                for c in range(k):
                    top = max(top, f[c])
                for c in range(k):
                    g[c] = math.exp(f[c] - top)
                    total += g[c]
                for c in range(k):
                    chance = g[c] / total
                    g[c], curvature = y[c] - chance, curvature + chance * (1 - chance) / 2
            else:
                # Capped, or one wrong target would widen the spread around it and hide itself.
                g[0] = min(y[0] * math.exp(-f[0]), 5.0) - 1
            g[k] = curvature
            for c in range(k + 1):
                g[c] *= weights[i]
            rows[size], size = i, size + 1

        mean, total = 1e-300, 0.0
        for j in range(d):
            mean += gains[j] / d
        for j in range(d):
            chances[j] = (gains[j] / mean + 0.1) ** 0.7 if counts[j] else 0.0
            total += chances[j]
            gains[j] *= 0.98
        tried = min(_MOST_INPUTS, d / 2 + 1) / max(total, 1e-300)

        first = 0
        while True:
            nodes = first + 1
            for a in range(first, first + nodes):
                for c in range(k + 1):
                    sums[a, c] = 0
            for at in range(size):
                for c in range(k + 1):
                    sums[node[rows[at]], c] += slopes[at, c]
            if nodes == width:
                break
            for a in range(nodes):
                best[a] = 0
            for j in range(d):
                state = _draw(state)
                if state >= tried * chances[j] * 2147483647:
                    continue
                for a in range(nodes):
                    for b in range(counts[j] + 1):
                        for c in range(k + 1):
                            histogram[a, b, c] = 0
                for at in range(size):
                    a, b = node[rows[at]] - first, bins[j, rows[at]]
                    # Written out for one output, which is most of the work of most fits.
                    histogram[a, b, 0] += slopes[at, 0]
                    histogram[a, b, 1] += slopes[at, 1]
                    for c in range(2, k + 1):
                        histogram[a, b, c] += slopes[at, c]
                for a in range(nodes):
                    whole, before = sums[first + a], 0.0
                    for c in range(k + 1):
                        left[c] = 0
                    for c in range(k):
                        before += whole[c] ** 2 / (whole[k] + penalty)
                    for b in range(counts[j]):
                        for c in range(k + 1):
                            left[c] += histogram[a, b, c]
                        if whole[k] - left[k] < 0.01 * penalty:
                            break
                        state = _draw(state)
                        skipped = counts[j] > 1 and state > _THRESHOLD_SHARE * 2147483647
                        if skipped or left[k] < 0.01 * penalty:
                            continue
                        low, high = 0.0, 0.0
                        for c in range(k):
                            low, high = low + left[c] ** 2, high + (whole[c] - left[c]) ** 2
                        gain = low / (left[k] + penalty) + high / (whole[k] - left[k] + penalty)
                        # Rounding must not decide between splits that part the same rows.
                        if gain - before > best[a] + 1e-9 * gain:
                            best[a] = gain - before
                            inputs[tree, first + a], cuts[tree, first + a] = j, b
            for a in range(nodes):
                gains[inputs[tree, first + a]] += best[a]
            for i in range(n):
                at = node[i]
                node[i] = 2 * at + 1 + (bins[inputs[tree, at], i] > cuts[tree, at])
            first += nodes

        for a in range(width):
            for c in range(k):
                leaves[tree, a, c] = rate * sums[first + a, c] / (sums[first + a, k] + penalty)
        for i in range(n):
            for c in range(k):
                outputs[i, c] += leaves[tree, node[i] - first, c]
