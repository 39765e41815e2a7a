"""Does once what every command would do again. pytest imports this, and so does the server that forks the ranks."""

import gc
import inspect
from copy import copy, deepcopy
from functools import cache, lru_cache, wraps

import docstring_parser
import yaml
from jsonargparse import _core, _subcommands

from omni.app.options import flags

# Hundreds of tests run a command, and each would declare all options anew, with help texts out of the source files.
docstring_parser.parse_from_object = cache(docstring_parser.parse_from_object)
_declare = flags.make_parser
_search = _subcommands.find_action_and_subcommand


@cache
def _declared(*arguments, **keywords):
    parser = _declare(*arguments, **keywords)
    parser.found_actions = {}
    return parser


@wraps(_declare)
def _make_parser(*arguments, **keywords):
    return copy(_declared(*arguments, **keywords))  # parsing leaves notes on the parser, such as `--print_config`


def _find_action(parser, dest, exclude=None):
    """A command looks up some 800 keys, and each search goes through all options."""
    found, key = getattr(parser, "found_actions", {}), (dest, exclude, len(parser._actions))
    if key not in found:
        found[key] = _search(parser, dest, exclude)
    return found[key]


_core.find_action_and_subcommand = _subcommands.find_action_and_subcommand = _find_action
flags.make_parser = _make_parser
flags.make_parser("fit", False)

_load = yaml.safe_load
_loaded = lru_cache(256)(_load)


def _safe_load(stream):
    """Commands read the same long configurations again and again, with a parser that is written in Python."""
    return deepcopy(_loaded(stream)) if isinstance(stream, str | bytes) else _load(stream)


yaml.safe_load = _safe_load


def _except_for_vllm(function):
    @wraps(function)
    def call():
        if not inspect.currentframe().f_back.f_globals["__name__"].startswith("vllm."):
            function()

    return call


# A closing engine would thaw the libraries' objects, and each of vLLM's many full collections would then take seconds.
gc.freeze = _except_for_vllm(gc.freeze)
gc.unfreeze = _except_for_vllm(gc.unfreeze)
