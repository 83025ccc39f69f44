"""Another path to `threads.SharedSetting`."""

from stablegd.base.threads import SharedSetting

__all__ = ["SharedSetting"]
