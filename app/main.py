"""The `omni` command. It answers what it can before the seconds that importing torch takes."""

import sys
from importlib import metadata

from omni.app.doctor import command as doctor
from omni.app.options.recipes import describe_recipes
from omni.app.report import page
from omni.app.run import acceptance
from omni.app.run.records import InputError

COMMANDS = {
    "doctor": "Tell whether this machine or SLURM allocation can train, without a download.",
    "check": "Find bad rows, media and rewards before a run, without loading weights.",
    "prepare": "Download a recipe's models and data, for a cluster without a network.",
    "fit": "Train a model with GRPO, or by supervised fine-tuning.",
    "validate": "Measure reward and accuracy on the validation data.",
    "eval": "Evaluate a model or a run, with confidence intervals and pass@k, or compare two.",
    "report": "Write one HTML page about runs: curves, warnings and rollouts.",
    "accept": "Check a run against its recipe's acceptance thresholds.",
    "export": "Write a run's checkpoint as a Hugging Face folder.",
    "average": "Write the mean of several checkpoints as a Hugging Face folder.",
    "plan": "Work out the memory and disk that `omni fit` would need.",
    "serve": "Start a vLLM server for `--model.engine server`.",
    "slurm": "Submit `omni fit` as a SLURM job that requeues itself.",
}
_WITHOUT_TORCH = {"report": page.main, "accept": acceptance.main, "doctor": doctor.main}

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
    first = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if first in ("-h", "--help"):
        print(HELP.format(commands=_table(COMMANDS), recipes=_table(describe_recipes())))
        return 0
    if first == "--version":
        print(metadata.version("omni-grpo"))
        return 0
    if first not in COMMANDS:
        print(f"error: `{first}` is not a command. Start with one of: {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2

    try:
        if first in _WITHOUT_TORCH:
            return _WITHOUT_TORCH[first](sys.argv[2:])
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1

    from omni.app.commands import run

    return run(sys.argv[1:])


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"  {name:<{max(map(len, rows))}}  {text}" for name, text in rows.items())


if __name__ == "__main__":
    sys.exit(main())
