"""From what a row says about its images, videos and sounds to their decoded content."""

from omni.modules.common.moves import names_of_split

__getattr__ = names_of_split(__name__)
