"""What a file's rows of data look like, so that other rows can be told from them."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from stablegd.tables.dates import is_date
from stablegd.tables.numbers import is_number
from stablegd.tables.options import ReadOptions
from stablegd.tables.spelling import MISSING_WORDS, fold

# The header is sought among this many rows, and the later half of them shows what data look like.
FIRST_ROWS = 400
COMMENT_MARKS = ("#", "//", "%")
_TYPED_CELLS = 25


def usual_width(rows: list[list[str]]) -> int:
    counts = Counter(map(len, rows))
    # Titles and comments are short, so a long row counts for more.
    return max(counts, key=lambda width: (counts[width] * min(width, 3), width), default=1)


def is_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell)


@dataclass(frozen=True)
class Profile:
    """What a file's rows of data look like.

    Attributes:
        width: The usual number of cells.
        filled: The usual number of cells that are not empty.
        valued: The columns of numbers or dates.
        labels: For each column of a few recurring texts, those texts.
        missing: The folded words that may stand for a missing cell.
    """

    width: int
    filled: int
    valued: list[int]
    labels: dict[int, set[str]]
    missing: frozenset[str]

    @classmethod
    def of(cls, rows: list[list[str]], options: ReadOptions) -> Self:
        sample = rows[:FIRST_ROWS]
        sample = sample[len(sample) // 2 :]
        width = usual_width(sample)
        sample = [row for row in sample if len(row) == width]
        missing = MISSING_WORDS | {"", *map(fold, options.missing)}
        valued, labels = [], {}
        for place, column in enumerate(zip(*sample, strict=True)):
            present = [cell for cell in column[:_TYPED_CELLS] if fold(cell) not in missing]
            if 2 * sum(map(is_value, present)) > len(present):
                valued.append(place)
            elif present and 2 * len(set(column)) <= len(column):
                labels[place] = set(column)
        filled = sorted(sum(map(bool, row)) for row in sample)[len(sample) // 2]
        return cls(width, filled, valued, labels, missing)

    def count(self, row: list[str]) -> tuple[int, int]:
        """Count the row's values and its words, in the columns that should hold values."""
        cells = [row[j] for j in self.valued if j < len(row) and fold(row[j]) not in self.missing]
        values = sum(map(is_value, cells))
        return values, len(cells) - values

    def known_labels(self, row: list[str]) -> int:
        return sum(j < len(row) and row[j] in labels for j, labels in self.labels.items())

    def spans(self, row: list[str]) -> bool:
        """Whether the row reaches across the table, as a title or a note does not."""
        filled = sum(map(bool, row))
        return 2 * filled > self.filled and len(row) >= self.width - 1 and any(row[: self.width])
