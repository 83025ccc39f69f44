"""Moved to estimators.encoder. This goes once apps/analyse imports it from there."""

from typing import Any

from stablegd.estimators import encoder


class Encoder(encoder.Encoder):
    codes = property(lambda self: self.columns)

    @classmethod
    def fit(cls, *arguments: Any) -> Any:
        fitted = encoder.Encoder.fit(*arguments)
        notices: list[Any] = [str(notice) for notice in fitted.notices]
        return cls(fitted.columns, fitted.descriptions, notices)
