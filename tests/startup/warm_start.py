"""Does once what every command would do again. pytest imports this, and so does the server that forks the ranks."""

import gc
import inspect
from copy import copy
from functools import cache, wraps

import docstring_parser

from omni.app.options import flags

# Hundreds of tests run a command, and each would declare all options anew, with help texts out of the source files.
docstring_parser.parse_from_object = cache(docstring_parser.parse_from_object)
_declared = cache(flags.make_parser)


@wraps(flags.make_parser)
def _make_parser(*arguments, **keywords):
    return copy(_declared(*arguments, **keywords))  # parsing leaves notes on the parser, such as `--print_config`


flags.make_parser = _make_parser
flags.make_parser("fit", False)


def _except_for_vllm(function):
    @wraps(function)
    def call():
        if not inspect.currentframe().f_back.f_globals["__name__"].startswith("vllm."):
            function()

    return call


# A closing engine would thaw the libraries' objects, and each of vLLM's many full collections would then take seconds.
gc.freeze = _except_for_vllm(gc.freeze)
gc.unfreeze = _except_for_vllm(gc.unfreeze)
