"""Train neural networks, and see how well they generalise with no validation split.

Only the names in `__all__` are public. Each is imported on first use, so that the command line
starts at once.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
