"""What a chat template writes around the turns, found by letting it render a short conversation."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from omni.modules.errors import OmniError
from omni.modules.families.text.tags import marks_thinking_or_answer
from omni.modules.types.prompts import Message

Render = Callable[[Sequence[Message]], str]

_SYSTEM = Message("system", ("Be kind.",))
_QUESTION = Message("user", ("Which fruit is it?",))
_REPLY = "A quince"
_FOLLOW_UP = "And this one?"


@dataclass(frozen=True)
class Turns:
    """A template's own text. All is empty or None where the template does not let it be known."""

    frame: str  # a whole conversation, with every role
    after_last_reply: str | None  # what follows the assistant's words at the end of a conversation
    after_earlier_reply: str  # what stands between them and the user's next words
    fault: str = ""  # why `after_last_reply` is None

    @classmethod
    def of_template(cls, render: Render) -> "Turns":
        answered = (_QUESTION, Message("assistant", (_REPLY,)))
        continued = (*answered, Message("user", (_FOLLOW_UP,)))
        last, fault = _try(render, answered)
        # Without a system turn, a template may write its own, and name tags there that the model is to write.
        longer = _try(render, (_SYSTEM, *continued))[0] or _try(render, continued)[0]
        if _REPLY not in last:
            return cls(longer, None, "", fault or "it leaves out the assistant's words")
        ending = last.rpartition(_REPLY)[2]
        return cls(longer + ending, ending, longer.partition(_REPLY)[2].partition(_FOLLOW_UP)[0])

    def end_id(
        self, tokenize: Callable[[str], list[int]], tags: Mapping[int, str], declared: Collection[int]
    ) -> int | None:
        """The token that ends the assistant's turn, or None if there is no such token.

        Args:
            tokenize: The family's.
            tags: The tokens that are no ordinary text, by id.
            declared: The checkpoint's own end-of-sequence tokens.
        """
        if self.after_last_reply is None:
            return None
        earlier = tokenize(self.after_earlier_reply)
        # Some templates have no end of their own: the next role's tag ends the turn.
        ending = tokenize(self.after_last_reply) if self.after_last_reply.strip() else earlier
        ends = [
            index
            for index, token in enumerate(ending)
            if token in declared or (token in tags and not marks_thinking_or_answer(tags[token]))
        ]
        if not ends:
            return None
        # Where every turn ends in several tokens, the model writes them all, and the first may also end its thinking.
        series = takewhile(lambda token: token in tags, ending[ends[0] :])
        return next((token for token in series if token in declared and token in earlier), ending[ends[0]])


def _try(render: Render, messages: Sequence[Message]) -> tuple[str, str]:
    """The text, or else why there is none."""
    try:
        return render(messages), ""
    except OmniError as error:
        return "", f"it fails with {type(error.__cause__).__name__}: {error.__cause__}"
