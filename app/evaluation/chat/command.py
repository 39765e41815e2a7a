"""The arguments of `omni chat`. They are read before torch is imported, so help and mistakes come at once."""

import argparse
from collections.abc import Sequence
from functools import partial

from omni.app.evaluation import sampling
from omni.modules.errors import require

MEDIA_KINDS = ("image", "video", "audio")


def main(arguments: Sequence[str]) -> int:
    flags = _parser().parse_intermixed_args(arguments)
    require(
        flags.prompt_template is None or "{question}" in flags.prompt_template,
        "--prompt-template lacks {question}, which stands for what you ask. Add it; on its own, it changes nothing.",
    )
    require(flags.question is None or flags.question.strip(), "The question is empty. Write one, or leave it out.")
    # Only here, because they import torch.
    from omni.app.evaluation.chat.session import chat
    from omni.app.run.libraries import using_libraries

    with using_libraries(on_several_ranks=False):
        return chat(flags)


def _with_kind(kind: str, path: str) -> tuple[str, str]:
    """Media of all kinds share one list, which keeps their order."""
    return kind, path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "omni chat",
        usage="omni chat RUN|MODEL [QUESTION] [--step N] [--image PATH] [--temperature T] ...",
        description="Talk to a model. A run is asked as it was in training: with its chat template, system prompt, "
        "prompt template, tools, stop strings and processor settings. /help lists the commands of a session.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="RUN|MODEL", help="A run or checkpoint, an export, a hub name or an adapter.")
    parser.add_argument("question", nargs="?", metavar="QUESTION", help="Answer this and end. `-` reads all of stdin.")
    parser.add_argument("--step", type=int, metavar="N", help="Of a run. 0 is its initial model. Default: the latest.")
    for kind in MEDIA_KINDS:
        parser.add_argument(
            f"--{kind}",
            dest="media",
            action="append",
            default=[],
            type=partial(_with_kind, kind),
            metavar="PATH",
            help="Goes with the first question. Repeatable.",
        )
    parser.add_argument("--device", help="Such as cpu or cuda:1. Default: a GPU if there is one.")
    parser.add_argument(
        "--model.name_or_path", dest="base", metavar="NAME", help="The run's base model, if it has moved."
    )
    group = parser.add_argument_group("the prompt", "Each defaults to the run's.")
    for name, option, letter, text in (
        ("system", "data.system_prompt", "TEXT", "The system prompt. '' is none."),
        ("prompt-template", "data.prompt_template", "TEXT", "Text around {question}, for each of your turns."),
        ("chat-template", "model.policy.chat_template", "TEMPLATE", "A Jinja text, a file, or a model that has one."),
    ):
        group.add_argument(f"--{name}", metavar=letter, help=text)
        group.add_argument(f"--{option}", dest=name.replace("-", "_"), help=argparse.SUPPRESS)
    group.add_argument(
        "--tools",
        action="append",
        metavar="TOOL",
        help="In place of the run's: an entry of data.tools, or a list of them. Repeatable. `none` is none.",
    )
    group.add_argument("--data.tools", dest="tools", action="append", help=argparse.SUPPRESS)
    formats = ("auto", "json", "xml", "short")
    group.add_argument("--tool-format", choices=formats, help="How the model writes a call.")
    group.add_argument("--model.policy.tool_format", dest="tool_format", choices=formats, help=argparse.SUPPRESS)
    group.add_argument("--context-length", type=int, metavar="N", help="Limit on the conversation, in tokens.")
    group.add_argument("--model.policy.context_length", dest="context_length", type=int, help=argparse.SUPPRESS)
    parser.add_argument(
        "--trust-remote-code",
        "--model.policy.trust_remote_code",
        nargs="?",
        const="true",
        choices=("true", "false"),
        help="Run Python code from the model's repository.",
    )
    sampling.add_flags(parser)
    parser.add_argument("--seed", type=int, metavar="N", help="Makes the replies repeatable.")
    return parser
