"""Google's Gemma models. The text-only Gemma 3 needs no family of its own."""

from omni.modules.families.gemma.gemma2 import Gemma2
from omni.modules.families.gemma.gemma3 import Gemma3
from omni.modules.families.gemma.gemma4 import Gemma4, Gemma4Text

FAMILIES = (Gemma2, Gemma3, Gemma4, Gemma4Text)
