"""NeMo Gym's rows: a request to OpenAI's Responses API, and beside it what the grader needs."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from omni.datamodules.columns.calls import question_index, with_text
from omni.datamodules.columns.chat import read_chat
from omni.datamodules.columns.roles import TEMPLATE_KWARGS
from omni.datamodules.columns.tool_forms import nested_schemas
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, TableLayout
from omni.datamodules.media.reader import USE_SOUND
from omni.datamodules.rewards.choices import read_options
from omni.datamodules.tables.values import Row, ground_truth, items_of, mapping_of, nested, optional_text
from omni.modules.errors import OmniError, require

_REQUEST = "responses_create_params"
# The Responses API has no part for sound, so Gym keeps it in the request's metadata.
_SOUND_KEYS = ("audio_data", "audio_url", "audio_path", "audio_paths")
_WORD = re.compile(r"(?<![\\{\w])[^\W\d_]{4}")  # not a LaTeX command or its argument
_STRICT = "strict_single_letter_boxed"
_ANOTHER_FORM = re.compile(r"</(?!think>|answer>)\w+>|\bJSON\b")  # in a prompt: a form that no built-in reward reads


class Gym(TableLayout):
    """The request's own sampling settings are not used: rollouts follow the recipe."""

    title = "NeMo Gym"
    columns = frozenset({_REQUEST})
    roles = ("options", "answer")
    notes = ("agent_ref", "grading_mode", "template_metadata", "metadata", "uuid", "question")
    rewards = (RewardSettings("math_verify"),)
    marked = ()
    check_at_start = True

    def read(self, row: Row) -> Example:
        request = mapping_of(row.get(_REQUEST), _REQUEST)
        metadata = mapping_of(request.get("metadata"), "metadata")
        turns, inline = read_chat(request.get("input"), f"{_REQUEST}.input")
        if instructions := optional_text(request, "instructions"):
            turns.insert(0, ("system", instructions))
        if sounds := [item for key in _SOUND_KEYS for item in items_of(metadata.get(key), key)]:
            require("audio" not in dict(inline), "it has sounds both in `input` and in `metadata`. Use one of them.")
            inline += [("audio", {"audio": sound}) for sound in sounds]
            asking = question_index(turns)
            turns[asking] = with_text(turns[asking], "<audio>" * len(sounds) + turns[asking][1])
        # The converter carries the source's columns along, so `video` may repeat what the request holds.
        media = self.media_of({USE_SOUND: row.get(USE_SOUND, metadata.get(USE_SOUND))} if inline else row, inline)
        arguments = mapping_of(metadata.get(TEMPLATE_KWARGS), TEMPLATE_KWARGS)
        if tools := nested_schemas(request.get("tools"), f"{_REQUEST}.tools"):
            choice = request.get("tool_choice") or "auto"
            require(
                choice == "auto",
                f"its `tool_choice` is {choice!r:.80}, but a model is trained only on what it chooses itself. Set it "
                "to auto.",
            )
            for tool in tools:
                tool["function"].pop("strict", None)  # it is meant for the API, and Gym does not show it to the model
            arguments = arguments | {"tools": tools}
        answer = ground_truth(row, "expected_answer", *self.found.roles.get("answer", ()))
        return Example(turns, media, answer, template_kwargs=arguments)

    def check_providers(self, example: Example, names: Collection[str]) -> None:
        require(
            "gym" in names or not mapping_of(example.row.get(_REQUEST), _REQUEST).get("tools"),
            "it offers tools, which its NeMo Gym resources server runs. Set data.environment to that server's URL.",
        )

    def rewards_for(self, example: Example) -> Sequence[RewardSettings]:
        """Stands in for Gym's graders of choices and of maths. Any other row is refused, as it would always score 0."""
        row = dict(example.row)
        prompt = "\n".join(text for _, text in example.turns)
        if form := _ANOTHER_FORM.search(prompt):
            raise OmniError(f"its prompt asks for {form[0]}, which no built-in reward reads. Set data.rewards.")
        if not row.get("options"):
            agent = optional_text(row, "agent_ref.name")
            require("math" in agent or not agent, f"no built-in reward stands for its agent {agent}. Set data.rewards.")
            require(
                agent or not _WORD.search(example.answer),
                "it names no agent, and its answer has words, so it may not be maths. Set data.rewards.",
            )
            return self.rewards
        require(
            row.get("grading_mode") in (None, _STRICT) and not nested(row, "template_metadata.output_regex"),
            f"only the `grading_mode` {_STRICT} is built in, without a pattern of the row's. Set data.rewards.",
        )
        letters = _letters(row["options"])
        require(
            len(letters) >= 2 and example.answer.upper() in letters,
            f"its `expected_answer` {example.answer!r} must be one of two or more `options` ({', '.join(letters)}).",
        )
        return (RewardSettings("multiple_choice" if "boxed" in prompt else "final_answer"),)


def _letters(options: Any) -> list[str]:
    try:
        return list(read_options(options))
    except (TypeError, ValueError) as error:
        raise OmniError('its `options` cannot be read. Write them as [{"A": "milk"}, {"B": "water"}].') from error
