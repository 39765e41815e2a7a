"""From a path or a hub name to rows."""

from omni.modules.common.moves import names_of_split

__getattr__ = names_of_split(__name__)
