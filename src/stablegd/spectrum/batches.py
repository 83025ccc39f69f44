"""Another path to `hessian`."""

import sys

from stablegd.spectrum import hessian

sys.modules[__name__] = hessian
