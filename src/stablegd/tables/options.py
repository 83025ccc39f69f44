"""What can be said about a file before it is read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stablegd.base.errors import InputError

DAY_FIRST, MONTH_FIRST = "day-first", "month-first"
SPACES = " "  # As a separator, a space stands for any run of spaces and tabs.
_MARKS = {"comma": ",", "point": ".", "dot": ".", "semicolon": ";", "pipe": "|"}
_MARKS |= {"tab": "\t", "\\t": "\t", "space": SPACES, "spaces": SPACES}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. What is None is worked out from the file.

    Attributes:
        header: The line of the column names, or 0 if there are none.
        training: Whether the limit on training rows applies.
        target: The column to predict. A line that holds its name is the header.
        missing: Words or codes for a missing cell. If any is given, no other word is one in text.
    """

    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: int | None = None
    decimal: str | None = None
    dates: str | None = None
    missing: Sequence[str] = ()
    target: str | None = None
    training: bool = False

    def __post_init__(self) -> None:
        for name in ("separator", "decimal"):
            given = getattr(self, name)
            object.__setattr__(self, name, _MARKS.get(str(given).lower(), given))
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(f"--separator is {self.separator!r}. Give one character, or its name.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal is {self.decimal!r}. Give point or comma.")
        if self.dates not in (None, DAY_FIRST, MONTH_FIRST):
            raise InputError(f"--dates is {self.dates!r}. Give {DAY_FIRST} or {MONTH_FIRST}.")


@dataclass(frozen=True)
class TrainingSchema:
    """How a training file was read. It settles what a file to predict leaves open, and no more.

    Attributes:
        columns: All of the training file's, in order. They name a file that has no header.
        categories: For each text input, its values as the model knows them.
        units: For each numeric input, its usual sign or unit, or "" for bare numbers.
        years: For each input of dates, the middle year, to which short years are read nearest.
    """

    columns: Sequence[str] = ()
    target: str | None = None
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    missing: Sequence[str] = ()
    units: Mapping[str, str] = field(default_factory=dict)
    years: Mapping[str, int] = field(default_factory=dict)

    def joined(self, others: Iterable["TrainingSchema"]) -> "TrainingSchema":
        """Add the categories of the same table's other fits."""
        known = dict(self.categories)
        for other in others:
            known |= {k: sorted({*v, *known.get(k, ())}) for k, v in other.categories.items()}
        return replace(self, categories=known)
