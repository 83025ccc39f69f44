"""Another path to `threads.single_threaded_blas`."""

from stablegd.base.threads import single_threaded_blas

__all__ = ["single_threaded_blas"]
