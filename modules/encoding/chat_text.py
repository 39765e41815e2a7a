"""A row's conversation as text and as tokens. What goes wrong here is a fault of the row, and names its cause."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from omni.modules.encoding.tools.dialect import Dialect
from omni.modules.encoding.tools.schemas import tools_in
from omni.modules.encoding.tools.values import as_json
from omni.modules.encoding.typed_tokens import TypedTokens
from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.family import Family
from omni.modules.types.prompts import Message

_PIECE = 1 << 16  # characters of a very long text that are tokenized at a time
# A generation prompt may end differently from the start of a finished turn, as with an opened <think>.
_MAX_OPENING_TOKENS = 16


class ChatText:
    """Renders rows with the model's chat template, which may neither drop their parts nor be controlled by them."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self.typed = TypedTokens(family)
        self.dialect = Dialect(family)
        self._left_out = lru_cache(1024)(self._turns_left_out)

    def render(self, messages: Sequence[Message], template_kwargs: Mapping[str, Any] | None = None) -> str:
        """The text for `tokenize`. Special tokens that were typed in the row bear marks, which `unmarked` removes."""
        try:
            messages = [self.typed.marked(message) for message in messages]
            arguments = self.typed.marked_value(template_kwargs or {})
        except RecursionError:
            raise OmniError("its tools, calls or chat_template_kwargs are nested too deeply. Remove them.") from None
        require(isinstance(arguments, dict), "its chat_template_kwargs are no object of names and values. Make it one.")
        messages = self.dialect.adapted(messages, arguments)
        text = (
            self._with_tools(messages, arguments)
            if arguments.get("tools")
            else self._family.render(messages, arguments)
        )
        require(text, "the chat template makes an empty text of it. Change its turns or remove the row.")
        self._check_turns(messages, text)
        return text

    def render_marked(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        """For a bridge: what `typed` has marked already, without checks, and without Omni's description of tools."""
        messages = self.dialect.adapted(messages, arguments)
        is_hidden = arguments.get("tools") and not self.dialect.lists_tools
        return self._family.render(messages, {**arguments, "tools": None} if is_hidden else arguments)

    def reply_start(self, asked: Sequence[int], answered: Sequence[int]) -> int:
        """Where the assistant's tokens begin, given those of a conversation without its last turn and with it."""
        differences = (index for index, pair in enumerate(zip(asked, answered, strict=False)) if pair[0] != pair[1])
        start = next(differences, len(asked))
        require(
            len(asked) - start <= _MAX_OPENING_TOKENS,
            f"{self._family.template_name} rewrites the prompt once it is answered, so the assistant's tokens "
            f"cannot be told apart. Change {self._family.template_place}, or model.policy.chat_template_kwargs.",
        )
        return start

    def tokenize(self, text: str) -> list[int]:
        try:
            return self.typed.tokenize(text)
        except Exception as error:  # the tokenizers library raises the base class
            raise OmniError(f"the tokenizer fails on it ({first_line(error)}). Mend its text or remove it.") from error

    def far_exceeds(self, text: str, limit: int) -> bool:
        """Whether a very long text has over twice `limit` tokens. It reads no more of it than it takes to tell."""
        if len(text) <= max(_PIECE, 2 * limit):
            return False
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self.tokenize(text[start : start + _PIECE]))
            if count > 2 * limit:
                return True
        return False

    def _with_tools(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        without = {**arguments, "tools": None}
        if self.dialect.lists_tools:
            text = self._family.render(messages, arguments)
            if text != self._family.render(messages, without):
                return text
        tools = tools_in(arguments)
        text = self._family.render(self.dialect.described(messages, tools), without)
        require(
            all(name in text or as_json(name) in text for name in tools),
            f"{self._family.template_name} leaves out its system turn, in which the tools are described. "
            "Remove that turn.",
        )
        return text

    def _check_turns(self, messages: Sequence[Message], text: str) -> None:
        for index in self._left_out(tuple(message.role for message in messages)):
            message = messages[index]
            others = [other for place, other in enumerate(messages) if place != index]
            said = _said([message]).strip()
            require(
                not said or text.count(said) > _said(others).count(said),
                f"{self._family.template_name} leaves out its {message.role} turn, so the model would "
                "never see it. Put that text into the user's turn, or choose a model that takes such a turn.",
            )

    def _turns_left_out(self, roles: tuple[str, ...]) -> list[int]:
        """Which turns the template drops from any conversation of these roles. It may shorten the assistant's.

        Results have been put where it keeps them.
        """
        texts = [f"Turn {index} of this talk" for index in range(len(roles))]
        try:
            rendered = self._family.render([Message(role, (text,)) for role, text in zip(roles, texts, strict=True)])
        except OmniError:  # it needs something that the row has
            return []
        checked = (index for index, role in enumerate(roles) if role not in ("assistant", "tool"))
        return [index for index in checked if texts[index] not in rendered]


def _said(messages: Sequence[Message]) -> str:
    return "".join(part for message in messages for part in message.parts if isinstance(part, str))
