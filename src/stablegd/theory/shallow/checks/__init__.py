"""The checks of Richards & Kuzborskij (2021)."""
