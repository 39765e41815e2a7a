"""The entry point of `omni`: its help and its version. Each command is a row in `commands.py`."""

import os
import sys

INTERRUPTED = 130  # the shell's status for Ctrl-C

HELP = """\
usage: omni fit --config RECIPE.yaml [--config OVERLAY.yaml ...] [--KEY VALUE ...]
       omni doctor [--config RECIPE.yaml]
       omni check --config RECIPE.yaml [--engine]
       omni report RUN ...
       omni eval RUN|MODEL [--data.val PATH] [--against MODEL]
       omni export RUN OUT

Reinforcement learning for multimodal models.

commands:
{commands}

{options}

shipped recipes:
{recipes}

`omni COMMAND --help` explains a command, and `omni fit --help-all` every option."""


def main() -> int:
    # Huge pages for large tensors in host memory, which spares most page faults. torch reads this only once.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        return _dispatch()
    except KeyboardInterrupt:
        return INTERRUPTED


def _dispatch() -> int:
    # Imported here, so that Ctrl-C during the imports gives no traceback either.
    from importlib import metadata

    from omni.app.commands import COMMANDS, run

    first = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if first in ("-h", "--help"):
        print(_overview())
        return 0
    if first == "--version":
        print(metadata.version("omni-grpo"))
        return 0
    if first not in COMMANDS:
        print(f"error: `{first}` is not a command. Start with one of: {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    return run(sys.argv[1:], checks_first=True)


def _overview() -> str:
    from omni.app.commands import COMMANDS
    from omni.app.options.advice.help import main_options, table
    from omni.app.options.flags import make_parser
    from omni.app.options.recipes import describe_recipes

    return HELP.format(
        commands=table([(name, command.summary) for name, command in COMMANDS.items()]),
        options=main_options(make_parser()),
        recipes=table(list(describe_recipes().items())),
    )


if __name__ == "__main__":
    sys.exit(main())
