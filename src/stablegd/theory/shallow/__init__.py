"""Richards & Kuzborskij (2021): a two-layer network, its first layer, and the squared loss."""

PAPER = "Richards & Kuzborskij 2021"
