"""Turn a text file's bytes into text."""

import codecs
import re

from stablegd.base.errors import InputError

# UTF-32's marks come first, as one of them begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
# Western European text has its accents one or two at a time, and other scripts have them in runs.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}")
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19]")
_SAMPLE = 1 << 16


def decode(content: bytes, encoding: str | None, source: str) -> tuple[str, list[str]]:
    """Return the text, and a notice if its encoding is a guess."""
    notices = []
    used = encoding or _unicode_encoding(content)
    try:
        text = content.decode(used)
    except LookupError:
        raise InputError(
            f"Unknown --encoding {encoding!r}. Give one such as utf-8, utf-16 or cp1252."
        ) from None
    except UnicodeError as error:
        start = getattr(error, "start", 0)
        if encoding or used != "utf-8":
            line = content.count(b"\n", 0, start) + 1
            raise InputError(
                f"{source}, line {line}: this is not {used} text. Name its encoding with "
                "--encoding, or save it as UTF-8."
            ) from None
        text, used = _legacy(content, start)
        notices.append(f"Read the file as {used}. If its letters look wrong, give --encoding.")
    if _BINARY.search(text):
        raise InputError(
            f"{source} is not a table that can be read. Give a CSV, TSV, xlsx or Parquet file, "
            "uncompressed, and name an unusual text encoding with --encoding."
        )
    # Joined files have byte-order marks inside, and MS-DOS ends a file with Ctrl-Z.
    return text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a"), notices


def _unicode_encoding(content: bytes) -> str:
    for marks, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(marks):
            return encoding
    start = content[:_SAMPLE]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _legacy(content: bytes, first_accent: int) -> tuple[str, str]:
    guesses = ["cp1252"]
    if _OTHER_SCRIPT.search(content):
        import chardet

        line_start = content.rfind(b"\n", 0, first_accent) + 1
        sample = content[line_start : line_start + _SAMPLE]
        guesses.insert(0, chardet.detect(sample)["encoding"] or "cp1252")
    for guess in guesses:
        try:
            return content.decode(guess), guess
        except (LookupError, UnicodeError):
            continue
    return content.decode("latin-1"), "latin-1"
