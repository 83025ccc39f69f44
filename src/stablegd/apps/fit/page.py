"""The report.html of a fit."""

from stablegd.apps.fit import figures, words
from stablegd.apps.fit.assessment import Assessment
from stablegd.apps.fit.calibration import LEVEL
from stablegd.apps.report.page import render


def report_html(assessment: Assessment, notices: list[str]) -> str:
    """Render the page. The notices are those of the table and of the fit."""
    return render(
        "fit.html",
        assessment=assessment,
        notices=notices,
        level=LEVEL,
        figures=figures,
        words=words,
    )
