"""A page that needs no other file, no script and no network."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import jinja2

from stablegd.base.archive import write_file
from stablegd.base.errors import InputError
from stablegd.base.files import probe
from stablegd.report import figures, words
from stablegd.report.authors import author_of


def render_page(template: str, values: Mapping[str, object]) -> str:
    """Fill in a template. All of the user's text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stablegd.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=words.number, count="{:,}".format, percent="{:.0%}".format)
    environment.globals.update(draw=figures, words=words)
    return environment.get_template(template).render(values)


def write_page(
    path: str | os.PathLike[str],
    author: str,
    template: str,
    values: Callable[[], Mapping[str, object]],
) -> Path:
    """Write one page. Its place is checked before its `values` are made, which may take long."""
    path = Path(path)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists.")
    if (other := author_of(path)) not in (None, author):
        raise InputError(f"{path} was written by `{other}`. Name another file.")
    try:
        probe(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
    write_file(path, render_page(template, values()), overwrite=True)
    return path
