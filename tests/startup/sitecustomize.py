"""Python runs this first in every process that a test starts, since conftest.py puts this folder on PYTHONPATH.

Importing torch and the others makes millions of objects that stay. The garbage collector would spend a third of the
imports' time on them, and seconds more at the exit.
"""

import atexit
import gc

gc.set_threshold(200_000, 10, 100)
atexit.register(gc.freeze)
