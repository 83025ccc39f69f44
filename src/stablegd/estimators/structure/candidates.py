"""Ways in which rows might belong together, from the inputs alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats, Indices, chunks
from stablegd.estimators.quick_model import standardised
from stablegd.heldout.copies import coincidence, components, joint, ranks

_FEWEST_PARTS, _LARGEST_SHARE = 10, 0.25
# The least share of the rows that are in parts of two or more: for one column's values, for equal
# or nearly equal rows, and for columns that are constant together
_SHARED = {"column": 0.3, "equal": 0.15, "near": 0.15, "together": 0.5}
# Rows coincide beyond chance if they do so this many times as often as independent columns would.
_BEYOND_CHANCE = 3
_SEEDS = 3
# Near copies have few neighbours at distances up to this many times their own.
_GAP, _QUERIES, _NEAREST = 1.5, 300, 30


@dataclass(frozen=True, eq=False)
class Candidate:
    """A partition of the rows.

    Attributes:
        kind: By one "column"; by several that are constant "together"; by all inputs being
            "equal"; or by their being "near".
        columns: Those that give it.
        parts: (n,), numbered from 0.
    """

    kind: str
    columns: tuple[str, ...]
    parts: Indices

    @property
    def sizes(self) -> Indices:
        return np.bincount(self.parts)

    @property
    def plausible(self) -> bool:
        """Whether the parts are many, none dominates, and enough rows have company."""
        many = len(self.sizes) >= _FEWEST_PARTS
        even = self.sizes.max() <= _LARGEST_SHARE * len(self.parts)
        return bool(many and even and _shared(self.parts) >= _SHARED[self.kind])


def candidates(codes: Mapping[str, Indices], used: list[str], *measured: Floats) -> list[Candidate]:
    """Return the plausible partitions. One that several columns give is listed for each.

    Args:
        codes: Each column's values as numbers, with 0 for a missing cell. Not all need be inputs.
        used: The inputs' names.
        measured: Each (n, d): the inputs that are continuous, and views of each free text.
    """
    found = [Candidate("column", (name,), blanks_apart(c)) for name, c in codes.items()]
    inputs = {name: codes[name] for name in used}
    for names in dict.fromkeys([tuple(used), *_constant_together(inputs)]):
        parts, chance = (
            joint(*map(inputs.get, names)),
            np.prod([coincidence(inputs[n]) for n in names]),
        )
        if coincidence(parts) > _BEYOND_CHANCE * chance:
            found.append(
                Candidate("equal" if len(names) == len(used) else "together", names, parts)
            )
    found += [Candidate("near", (), p) for p in map(_near_copies, measured) if p is not None]
    return [candidate for candidate in found if candidate.plausible]


def blanks_apart(codes: Indices) -> Indices:
    """Renumber a column's values, so that each row without one is alone."""
    return ranks(np.where(codes > 0, codes, -np.arange(len(codes))))


def _shared(parts: Indices) -> float:
    return float(np.mean(np.bincount(parts)[parts] > 1))


def _constant_together(codes: Mapping[str, Indices]) -> Iterator[tuple[str, ...]]:
    """Yield sets of columns that may describe one subject, such as its age, sex and height.

    A set grows from a column of many values. Another joins if rows that agree on the set agree on
    it too, far more often than chance, and if it leaves few more rows alone.
    """
    chance = {n: coincidence(c) for n, c in codes.items() if _shared(c) >= _SHARED["together"]}
    order = sorted(chance, key=chance.__getitem__)
    for seed in order[:_SEEDS]:
        names, parts = {seed}, codes[seed]
        for name in order * 2:
            if name in names or chance[name] == 1:
                continue
            finer, p = joint(parts, codes[name]), chance[name]
            pairs = coincidence(parts) * len(parts) * (len(parts) - 1) / 2
            agree = coincidence(finer) / coincidence(parts)
            surprising = agree - p > max(0.02, min(4 * np.sqrt(p * (1 - p) / pairs), 0.9 * (1 - p)))
            if surprising and _shared(finer) >= 0.85 * _shared(parts):
                names, parts = names | {name}, finer
        # An age and its decade say no more than the age.
        if not all(_in_step(codes[seed], codes[name]) for name in names):
            yield tuple(name for name in codes if name in names)


def _in_step(first: Indices, second: Indices) -> bool:
    """Say whether the second only rises, or only falls, as the first rises."""
    steps = (
        np.diff(second[np.lexsort([second, first])]),
        np.diff(second[np.lexsort([-second, first])]),
    )
    return bool((steps[0] >= 0).all() or (steps[1] <= 0).all())


def _near_copies(inputs: Floats) -> Indices | None:
    """Number the clusters of rows that a gap in the distances sets apart, if there is one."""
    z = standardised(inputs)
    if z.shape[1] < 2:
        return None
    norms = np.square(z).sum(axis=1)

    def distances(rows: slice) -> Floats:
        return np.asarray(np.sqrt(np.abs(norms[rows, None] + norms - 2 * z[rows] @ z.T)))

    count = min(_NEAREST, len(z) - 1)
    sample = distances(slice(None, None, -(-len(z) // _QUERIES)))
    nearest = np.sort(np.partition(sample, count, axis=1)[:, : count + 1], axis=1)[:, 1:]
    radii = np.sort(nearest, axis=None)
    within, beyond = (np.searchsorted(radii, r, "right") for r in (radii, _GAP * radii + 1e-6))
    # Past the rows that were looked at, every distance would seem to be followed by a gap.
    seen = _GAP * radii < np.median(nearest[:, -1])
    company = np.searchsorted(np.sort(nearest[:, 0]), radii, "right") / len(nearest)
    gaps = (
        seen
        & (radii > 1e-5)
        & (company >= _SHARED["near"])
        & (within >= 20)
        & (beyond <= 1.1 * within)
    )
    if not gaps.any():
        return None
    # Of the gaps that give most rows company, the emptiest
    gaps &= company >= 0.9 * company[gaps].max()
    radius = radii[gaps][np.argmin((beyond / within)[gaps])] * np.sqrt(_GAP)
    links = [
        np.argwhere(distances(r) <= radius) + np.array([r.start, 0]) for r in chunks(len(z), len(z))
    ]
    starts, ends = np.concatenate(links).T
    return components(starts, ends, len(z))
