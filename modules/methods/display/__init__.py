"""What a run shows while it trains: one progress bar, and none of the libraries' chatter."""

from omni.modules.methods.display.chatter import silence_chatter
from omni.modules.methods.display.stock_trainer import adopt

__all__ = ["adopt"]

silence_chatter()  # now, because a `Trainer` talks as it is built, which may be before any module is
