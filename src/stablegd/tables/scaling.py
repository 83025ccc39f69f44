"""Moved to estimators.encoder. This goes once apps/analyse imports it from there."""

from stablegd.estimators.encoder import NumericScale as NumericScale
