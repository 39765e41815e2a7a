"""The proof, without weights, that a model's template can carry episodes: its bridge, its calls and its results."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from omni.modules.encoding.measuring import MeasuringEncoder
from omni.modules.encoding.tools import probes
from omni.modules.encoding.tools.dialect import FORMAT_REMEDY
from omni.modules.encoding.tools.schemas import Schema, alternatives, choices, tools_in, types
from omni.modules.encoding.typed_tokens import unmarked
from omni.modules.errors import OmniError, require
from omni.modules.families.family import Family
from omni.modules.types.prompts import Message, ToolCall
from omni.modules.types.rollouts import Encoded

_EXAMPLES = {"string": "two words", "integer": 7, "number": 2.5, "boolean": False, "null": None}
_MAX_DEPTH = 3
_PLACES = {
    "tool": "in the template's tool turn",
    "media as user": "in a user turn after the template's tool turn",
    "user": "in a user turn, between <tool_response> tags",
}


@dataclass(frozen=True)
class Proof:
    """One thing that was tried."""

    name: str  # "bridge", "calls", or a kind of result: "text", "image", "video" or "audio"
    detail: str = ""  # how it is done, in a few words
    fault: str | None = None  # why it fails, and the remedy
    remark: str | None = None  # what a user should know although it works


def round_trip(family: Family, template_kwargs: Mapping[str, Any], kinds: Collection[str] = ("text",)) -> list[Proof]:
    """Try the bridge, the calls of the tools that `template_kwargs` list, and a result of each of these `kinds`.

    Without tools, results are an environment's user turns. Nothing is raised: a failure is a `Proof.fault`.
    """
    trial = _Trial(family, template_kwargs)
    items: dict[str, Callable[[], Proof]] = {"bridge": trial.bridge}
    if template_kwargs.get("tools"):
        items["calls"] = trial.calls
    items |= {kind: partial(trial.result, kind) for kind in ("text", *probes.MEDIA) if kind in kinds}
    proofs = []
    for name, prove in items.items():
        try:
            proofs.append(prove())
        except OmniError as error:
            proofs.append(Proof(name, fault=str(error)))
    return proofs


class _Trial:
    def __init__(self, family: Family, template_kwargs: Mapping[str, Any]) -> None:
        self._family = family
        self._options = template_kwargs
        self._encoder = MeasuringEncoder(family, family.settings.context_length, 1)
        self._role = "tool" if template_kwargs.get("tools") else "user"

    def bridge(self) -> Proof:
        bridge = self._bridged(probes.result(self._role, 0))
        thought = Message("assistant", (f"<think>\n{probes.MARKER}\n</think>\nA pear.",))
        text = self._encoder.text.render([probes.QUESTION, thought, probes.result("user", 0)], self._options)
        remark = (
            f"{self._family.template_name} drops earlier thinking once a user turn follows. An episode keeps it, so "
            "after an environment's reply, or a result in a user turn, the model reads more than it would in a chat."
        )
        shown = bridge.text.replace(str(probes.result(self._role, 0).parts[0]), "RESULT")
        return Proof("bridge", repr(shown), remark=None if probes.MARKER in text else remark)

    def calls(self) -> Proof:
        encoder = self._encoder
        parser = encoder.replies.parser()
        context = unmarked(encoder.text.render([probes.QUESTION], self._options))
        for call in self._example_calls():
            ids = encoder.replies.write([probes.QUESTION], Message("assistant", (), (call,)), self._options)
            read = encoder.read_turn(ids, context, self._options).calls
            require(
                read == (call,),
                f"a call of {call.name} with {dict(call.arguments)} is read back as "
                f"{[other.fault or dict(other.arguments) for other in read]}. Give each parameter one type, or "
                f"change the format. {FORMAT_REMEDY}",
            )
        writer = "the template" if encoder.text.dialect.lists_tools else "Omni"
        return Proof("calls", f"in {parser.name} format, described by {writer}")

    def result(self, kind: str) -> Proof:
        result = probes.result(self._role, 0, () if kind == "text" else (kind,))
        bridge = self._bridged(result)
        if kind == "text":
            self._check_tags_stay_text(bridge)
        place = _PLACES[self._encoder.text.dialect.placement([result])] if self._role == "tool" else "in a user turn"
        return Proof(kind, place)

    def _bridged(self, result: Message) -> Encoded:
        """The bridge for a result, which must be how the whole conversation ends, id for id."""
        reply = self._reply()
        bridge = self._bridge(reply, result)
        whole = self._encoder.encode([probes.QUESTION, reply, result], self._options)
        require(
            whole is not None and whole.ids[-len(bridge) :].tolist() == bridge.ids.tolist(),
            f"{self._family.template_name} does not end a conversation with the bridge {bridge.text!r}. "
            f"Change {self._family.template_place}.",
        )
        return bridge

    def _bridge(self, reply: Message, result: Message) -> Encoded:
        encoder = self._encoder
        closing = encoder.bridges.closing_id(reply, self._options)
        bridge = encoder.bridge(reply, [result], closing, self._options, encoder.context_length)
        assert bridge is not None  # a measuring encoder has endless room
        return bridge

    def _check_tags_stay_text(self, harmless: Encoded) -> None:
        family = self._family
        ids = {*family.stop_ids, *family.media_token_ids()}
        typed = " ".join(family.tokenizer.convert_ids_to_tokens(sorted(ids)))
        bridge = self._bridge(self._reply(), Message(self._role, (typed,)))
        counts = [sum(token in ids for token in encoded.ids.tolist()) for encoded in (harmless, bridge)]
        require(counts[0] == counts[1], f"the tokenizer of {family.path} cannot spell {typed} as text.")

    def _reply(self) -> Message:
        calls = tuple(self._example_calls()[:1])
        return Message("assistant", () if calls else ("A pear.",), calls)

    def _example_calls(self) -> list[ToolCall]:
        """A call of each tool, with a value for every parameter."""
        calls = []
        for name, tool in tools_in(self._options).items():
            root = tool.get("parameters")
            arguments = _example(root, root, 0) if isinstance(root, Mapping) else {}
            calls.append(ToolCall(name, arguments if isinstance(arguments, dict) else {}))
        return calls


def _example(schema: Any, root: Schema, depth: int) -> Any:
    schemas = alternatives(schema, root)
    if listed := choices(schemas):
        return listed[0]
    allowed = types(schemas)
    fields = {key: value for alternative in schemas for key, value in alternative.items() if depth < _MAX_DEPTH}
    if "array" in allowed:
        return [_example(fields["items"], root, depth + 1)] if "items" in fields else []
    if "object" in allowed or isinstance(fields.get("properties"), Mapping):
        return {key: _example(value, root, depth + 1) for key, value in (fields.get("properties") or {}).items()}
    return next((value for kind, value in _EXAMPLES.items() if kind in allowed), _EXAMPLES["string"])
