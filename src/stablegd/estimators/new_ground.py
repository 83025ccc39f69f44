"""How much further off a prediction may be, in a row that training did not prepare for."""

from fractions import Fraction

import numpy as np
from scipy import special

from stablegd.base.arrays import Floats
from stablegd.estimators.encoding.columns import UNSEEN, TextEncoder
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.inference import InferenceModel

# Beyond its range, even a column that had no effect may add this much for each deviation.
_LEAST_SLOPE = 0.05
# However many cells are unknown, a number is not further off than this many of its deviations.
_MOST_UNKNOWN = 1.5


def allowance(model: InferenceModel, rows: Encoded, outputs: Floats, level: Fraction) -> Floats:
    """Return (n, 1): the further error in the outputs (n, k), at its quantile for this level.

    A blank or unseen cell adds the root mean square change in the output, when typical values take
    its place. A cell outside the range adds the output's deviation over those values, for each
    deviation by which it is outside. The columns' errors may go together, so they are summed.
    """
    unknown, outside = np.zeros((2, len(outputs)))
    encoder, tail = model.encoder, (1 + float(level)) / 2
    for (name, block), novelty in zip(encoder.blocks.items(), rows.novelty.T, strict=True):
        if model.measured is None or not len(own := np.flatnonzero(novelty)):
            continue
        coder, novelty, inputs = encoder.columns[name], novelty[own], rows.inputs[own]
        typical, shares = coder.typical()
        tried = np.empty((len(shares), *outputs[own].shape))
        for found, values in zip(tried, typical, strict=True):
            inputs[:, block] = values / encoder.norm
            found[:] = model.function.predict(inputs)
        change, slope = (
            np.sqrt(np.tensordot(shares, np.square(tried - centre), 1).max(axis=1))
            for centre in (model.function.predict(rows.inputs[own]), np.tensordot(shares, tried, 1))
        )
        if (
            count := len(coder.shares if isinstance(coder, TextEncoder) else coder.levels or ())
        ) > 1:
            # The next of some sites is predicted from their mean and deviation, as by Student's t.
            wider = (
                special.stdtrit(count - 1, tail)
                / special.ndtri(tail)
                * np.sqrt((count + 1) / (count - 1))
            )
            new_site = wider * np.maximum(change, model.measured.get(name, 0.0))
            change = np.where(novelty == UNSEEN, new_site, change)
        else:
            slope = (
                np.full(len(own), model.measured[name])
                if name in model.measured
                else slope + _LEAST_SLOPE
            )
        unknown[own] += change * (novelty < 0)
        outside[own] += slope * novelty.clip(0)
    if model.target.classes is None:
        unknown = np.minimum(unknown, _MOST_UNKNOWN)
    return np.asarray(special.ndtri(tail) * (unknown + outside)[:, None])
