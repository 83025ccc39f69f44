import pytest


@pytest.fixture
def unrendered(monkeypatch):
    """Build a report's figures without rendering them, which is most of a small command's time."""
    monkeypatch.setattr("stablegd.apps.report.drawing.as_svg", lambda figure: b"")
