"""The outputs of `stablegd fit` and `stablegd predict`."""
