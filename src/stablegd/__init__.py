"""Train neural networks, and see how well they generalise with no validation split.

Only the names of this module are public. Each is imported on first use, so that the command line
starts at once.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
# This one needs PyTorch, and `import *` and `help` must work without it.
__all__.remove("TorchModel")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
