"""The named experiments of `stablegd study`."""
