"""The named experiments of `study`."""

# Kept apart from the studies, so that the command's help loads no numerical package.
NAMES = ("width", "scaling", "stability", "consistency", "oracle")
SEEDS, QUICK_SEEDS = 12, 3
