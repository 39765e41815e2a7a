"""NVIDIA's Nemotron models: Omni, Nano VL, the text-only hybrids and Llama-Nemotron."""

from omni.modules.families.nemotron.decilm import LlamaNemotron
from omni.modules.families.nemotron.hybrid import NemotronH
from omni.modules.families.nemotron.omni import Omni
from omni.modules.families.nemotron.v2 import OmniV2, TiledV2

FAMILIES = (Omni, OmniV2, TiledV2, NemotronH, LlamaNemotron)
