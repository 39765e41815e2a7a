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

common options:
  --config FILE                    A recipe: a file on disk, else a shipped one. Later ones overlay earlier ones.
  --model.name_or_path NAME        A Hugging Face model name or folder.
  --model.engine NAME              What generates the rollouts: auto, vllm, torch or server.
  --data.train PATH                Training data: a file, a folder or a hub name.
  --data.val PATH                  Validation data.
  --trainer.default_root_dir DIR   The run folder. A run that is already there is resumed.
  --trainer.max_steps N            How many steps to train; each is one round of rollouts and its updates.
  --trainer.devices N              Devices per node.
  --trainer.strategy NAME          How they share the work.
  --print_config                   Print the resolved configuration and exit.

shipped recipes:
{recipes}

`omni COMMAND --help` explains every option."""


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
    from omni.app.options.recipes import describe_recipes

    first = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if first in ("-h", "--help"):
        summaries = {name: command.summary for name, command in COMMANDS.items()}
        print(HELP.format(commands=_table(summaries), recipes=_table(describe_recipes())))
        return 0
    if first == "--version":
        print(metadata.version("omni-grpo"))
        return 0
    if first not in COMMANDS:
        print(f"error: `{first}` is not a command. Start with one of: {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    return run(sys.argv[1:])


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"  {name:<{max(map(len, rows))}}  {text}" for name, text in rows.items())


if __name__ == "__main__":
    sys.exit(main())
