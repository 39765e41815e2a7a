"""Python runs this first in every process that a test starts, since conftest.py puts this folder on PYTHONPATH.

Importing torch and the others makes millions of objects that stay. The garbage collector would spend a third of the
imports' time on them, and seconds more at the exit.
"""

import atexit
import gc
import os
import sys

_MANY_MODULES = 100
_frozen_modules = 0


def _freeze_new_libraries(phase, details):
    """An engine of vLLM asks for four full collections, each of which would walk through all that vLLM has imported."""
    global _frozen_modules
    if phase == "start" and details["generation"] == 2 and len(sys.modules) > _frozen_modules + _MANY_MODULES:
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__name__", "").startswith("vllm."):
            gc.freeze()
            _frozen_modules = len(sys.modules)


gc.set_threshold(200_000, 10, 100)
atexit.register(gc.freeze)
if not os.environ.get("OMNI_TEST_GPUS"):  # garbage that is frozen along would keep memory of the GPU
    gc.callbacks.append(_freeze_new_libraries)
