"""The conversation of `omni chat`. Replies go to stdout, and all else to stderr."""

import argparse
import io
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from omni.app.evaluation import sampling
from omni.app.evaluation.chat.attachments import open_attachment
from omni.app.evaluation.chat.partner import Partner, find_device, find_partner
from omni.app.evaluation.chat.streaming import Speaker
from omni.app.evaluation.chat.tools import as_history, exchange
from omni.app.run.terminal import show, show_error
from omni.datamodules.tools.schemas import name_in
from omni.datamodules.tools.toolbox import Toolbox
from omni.modules.distributed.seeds import request_seed
from omni.modules.distributed.threads import take_core_share
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.replies import ReplySettings, sample_replies
from omni.modules.errors import OmniError, require
from omni.modules.methods.generation import Framing
from omni.modules.methods.playing import play, prompt_with_tools
from omni.modules.policy.policy import Policy
from omni.modules.settings.policy import PolicySettings
from omni.modules.types.episodes import Turn
from omni.modules.types.prompts import MediaPart, Message
from omni.modules.types.rollouts import Encoded

log = logging.getLogger(__name__)

HELP = """\
/image PATH        Add an image to your next question. Likewise /video, /audio, and /video+audio for both tracks.
/reset             Begin a new conversation.
/help              Show this.
/exit              End, as Ctrl-D does. Ctrl-C stops a reply.
A line that ends in \\ goes on in the next. To begin a question with a slash, write two."""

_MEDIA_COMMANDS = ("image", "video", "audio", "video+audio")
_LIMITS = {
    "max_turns": "turns. --max-turns",
    "max_tokens": "tokens. --max-new-tokens",
    "context": "context. --context-length",
}
_COMMAND = re.compile(r"/([a-z+]+)(?:\s+(.*))?", re.DOTALL)


def chat(flags: argparse.Namespace) -> int:
    """Answer the one question of the flags, or else each line of stdin. Returns the exit status."""
    partner = find_partner(flags)
    choices = {name: getattr(flags, name) for name in (*sampling.NAMES, "seed")}
    settings = ReplySettings.choose(partner.rollout, **choices)
    media = [open_attachment(kind, path) for kind, path in flags.media]
    device = find_device(flags.device)
    take_core_share(ranks_on_node=1)
    family = partner.load_family()
    toolbox = partner.tools.open(family)
    require(toolbox or flags.max_turns is None, "--max-turns has no effect without tools. Add --tools, or drop it.")
    log.info("%s", "\n".join(_description(partner, family.settings, settings, device, toolbox)))
    session = Session(partner.load_policy(family, device), partner.framing, settings, toolbox)
    for part in media:
        session.attach(part)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if flags.question is None:
        return _converse(session)
    session.ask(sys.stdin.read().strip() if flags.question == "-" else flags.question)
    return 0


class Session:
    """A conversation. A question or a file that cannot be used leaves it as it was."""

    def __init__(
        self, policy: Policy, framing: Framing, settings: ReplySettings, toolbox: Toolbox | None = None
    ) -> None:
        self._policy = policy
        self._toolbox = toolbox
        self._template_kwargs = {"tools": toolbox.schemas()} if toolbox else {}
        self._framing = framing
        self._settings = settings
        self._encoder = Encoder(policy, policy.settings.context_length, settings.max_new_tokens)
        self._replies = 0
        self.messages = framing.opening()
        self.attached: list[MediaPart] = []  # for the next question

    def reset(self) -> None:
        self.messages = self._framing.opening()
        self.attached = []

    def attach(self, part: MediaPart) -> None:
        """It is encoded at once, so that a fault shows now. The cache keeps its features."""
        self._encode([Message("user", (*self.attached, part))], f"{part.name} does not fit into", "")
        self.attached.append(part)

    def ask(self, question: str) -> None:
        """Stream the reply. One that Ctrl-C stops stays in the conversation as far as it came."""
        require(question, "The question is empty. Write one.")
        messages = [*self.messages, Message("user", (*self.attached, self._framing.around(question)))]
        prompt = self._encode(messages, "With this question, the conversation fills", "/reset begins a new one. ")
        settings = replace(self._settings, seed=request_seed(self._settings.seed, self._replies))
        self._replies += 1
        speaker = Speaker(self._policy)
        turns: list[Turn] = []  # those that are over
        try:
            if self._toolbox is None:
                self._reply(prompt, settings, speaker)
            else:
                self._play(messages, settings, speaker, turns)
        finally:
            if turns or speaker.text is not None:
                self.messages = [*messages, *as_history(turns, speaker.text, self._encoder)]
                self.attached = []

    def _reply(self, prompt: Encoded, settings: ReplySettings, speaker: Speaker) -> None:
        with speaker.streaming(prompt) as on_tokens:
            (reply,) = sample_replies(self._policy, [prompt], settings, on_tokens)
        if reply.truncated:
            flag = "--max-new-tokens" if len(reply.ids) == settings.max_new_tokens else "--context-length"
            log.info("(Cut off after %d tokens. %s allows more.)", len(reply.ids), flag)

    def _play(self, messages: list[Message], settings: ReplySettings, speaker: Speaker, turns: list[Turn]) -> None:
        """Each question is an episode, with a session of its own."""

        def on_turn(turn: Turn) -> None:
            turns.append(turn)
            speaker.text = None
            for line in exchange(turn):
                show(line, file=sys.stderr)

        assert self._toolbox is not None
        prompt = prompt_with_tools("the question", messages, self._toolbox, self._template_kwargs["tools"])
        episode = play(self._encoder, speaker, prompt, settings, on_turn)
        require(episode.fault is None, f"The reply has ended early, since {episode.fault}")
        if episode.ending in _LIMITS:
            log.info("(The reply has run out of %s allows more.)", _LIMITS[episode.ending])

    def _encode(self, messages: Sequence[Message], too_long: str, remedy: str) -> Encoded:
        try:
            encoded = self._encoder.encode(messages, self._template_kwargs)
        except OmniError as error:
            cause = re.sub(r" or remove the row| from the row", "", str(error))
            raise OmniError(f"This turn cannot be asked: {cause}") from error
        if encoded is None:
            length = self._encoder.context_length
            raise OmniError(f"{too_long} the context of {length} tokens. {remedy}--context-length allows more.")
        return encoded


def _converse(session: Session) -> int:
    """Where no person is typing, a line that failed shows in the exit status, and Ctrl-C ends the program."""
    is_typed = sys.stdin.isatty()
    has_failed = False
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` its line editing and history)
        log.info("/help lists the commands, and Ctrl-D ends.")
    while True:
        try:
            if not _obey(session, _read_turn(is_typed)):
                break
        except EOFError:
            break
        except KeyboardInterrupt:
            if not is_typed:
                raise
            show("(Stopped. Ctrl-D ends the session.)", file=sys.stderr)
        except OmniError as error:
            show_error(error)
            has_failed = True
        except torch.OutOfMemoryError:
            show_error("The GPU has run out of memory. /reset begins a new conversation.")
            has_failed = True
    if session.attached:
        log.warning("No question followed %s.", ", ".join(part.name for part in session.attached))
    return int(has_failed and not is_typed)


def _read_turn(is_typed: bool) -> str:
    """A line, with those that it goes on in."""

    def read(sign: str) -> str:
        if is_typed and not sys.stdout.isatty():  # the sign is no part of the replies
            print(sign, end="", file=sys.stderr, flush=True)
        return input(sign if is_typed and sys.stdout.isatty() else "").removesuffix("\r")

    text = read(">>> ")
    with suppress(EOFError):
        while text.endswith("\\"):
            text = f"{text[:-1]}\n{read('... ')}"
    return text.strip()


def _obey(session: Session, line: str) -> bool:
    """Carry out a command, or ask a question. False if the user wants to end."""
    match = _COMMAND.fullmatch(line)
    if match is None:
        if line:
            session.ask(line[1:] if line.startswith("//") else line)
    elif match[1] in _MEDIA_COMMANDS:
        session.attach(open_attachment(match[1], match[2] or ""))
        log.info("(It goes with your next question.)")
    elif match[1] in ("reset", "clear"):
        session.reset()
        log.info("(A new conversation.)")
    elif match[1] == "help":
        show(HELP, file=sys.stderr)
    else:
        require(match[1] in ("exit", "quit"), f"/{match[1]} is no command. /help lists them.")
        return False
    return True


def _description(
    partner: Partner, policy: PolicySettings, settings: ReplySettings, device: torch.device, toolbox: Toolbox | None
) -> Iterator[str]:
    """What shapes the prompts and the replies. `policy` includes what an adapter's folder has added."""
    limits = (settings.max_new_tokens, settings.stop, settings.max_turns if toolbox else None)
    record = sampling.sampling_record(settings.temperature, settings.filters, *limits)
    environment = partner.tools.environment
    given = policy.chat_template and f"model.policy.chat_template, {policy.chat_template[:50]!r}..."
    rows = {
        "chat template": given or "the model's own",
        "template arguments": policy.chat_template_kwargs,
        "system prompt": repr(partner.framing.system_prompt) if partner.framing.system_prompt else "none",
        "prompt template": partner.framing.prompt_template and repr(partner.framing.prompt_template),
        "tools": toolbox and ", ".join(map(name_in, toolbox.schemas())),
        "environment": environment
        and f"{environment} is left out with its tools, since it needs a row. `omni eval` plays it.",
        "processor settings": policy.processor_kwargs,
        "sampling": sampling.sampling_text(record),
    }
    yield f"Chatting with {partner.title}, on {device}, within {policy.context_length} tokens."
    yield from (f"  {name}: {value}" for name, value in rows.items() if value)
