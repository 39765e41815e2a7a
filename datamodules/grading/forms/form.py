"""What a reward function is called with."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from omni.datamodules.grading.calling import Call
from omni.datamodules.grading.episodes.transcript import as_completion, as_extra_info, single_turn
from omni.datamodules.grading.forms.second import SecondParameter
from omni.datamodules.grading.grader import Task
from omni.datamodules.grading.results import Unavailable

# In the forms of TRL and verl's batches, a function gets a group's responses at once, and a list for each column.
Kind = Literal["omni", "verl", "trl", "verl batch"]

RESPONSE = "response"
ANSWER = "answer"
COLUMN_OR_ANSWER = "ground_truth column, or else answer"
# These two come from the episodes. Without such a value, the parameter gets the column of its name.
EPISODE = "episode"
ENVIRONMENTS = "environments"
_OF_THE_ROW = {"row", "messages", "prompt", "prompts", "data_source", "extra_info", "ground_truth"}
_KEPT_FROM_TRL = {"prompt", "completion", "completion_ids"}  # columns that its trainer does not pass either


@dataclass(frozen=True)
class Form:
    """Which parameter of a reward function gets what. `recognise` reads it from the signature."""

    kind: Kind
    values: Mapping[str, str]  # for each parameter that Omni fills, the name of its value, such as `gold`: `answer`
    by_position: Sequence[str] = ()  # the leading parameters that are not passed by keyword
    required: Collection[str] = ()  # the parameters without a default
    columns: Sequence[str] = ()  # the parameters that get the column of their name
    second: SecondParameter | None = None  # the one that `values` gives the answer only because of its place
    takes_all_columns: bool = False
    parameters: Collection[str] = ()  # all that it names, and its options. `**kwargs` gets no column of these names.
    withheld: Collection[str] = ()  # names that its writer may have meant as columns, and that count as options
    may_forward: bool = False  # it grades one response, and its `**kwargs` get more than options
    reads: Collection[str] = field(default_factory=frozenset)  # the parameters that its code may use
    keys: Collection[str] | None = None  # if it uses its `**kwargs`, the texts in its code, which may be keys of them
    wants_conversations: bool | None = None  # what the annotation of `completions` says

    @property
    def is_batch(self) -> bool:
        return self.kind in ("trl", "verl batch")

    @property
    def reads_columns(self) -> bool:
        read = {value for name, value in self.values.items() if name in self.reads}
        is_open = self.takes_all_columns and self.keys is not None
        named = [name for name in self.columns if self.kind == "trl" or name in self.required]
        return is_open or bool(named) or "row" in self.values.values() or bool(read & _VERL_COLUMNS)

    @property
    def possible_columns(self) -> set[str]:
        """The lower-case names of the parameters that get a column if the rows have it."""
        second = [self.second.name] if self.second and not self.second.means_the_answer else []
        named = [name for name in (EPISODE, ENVIRONMENTS) if name in self.values and name in self.parameters]
        return {name.lower() for name in (*self.columns, *second, *named)}

    @property
    def reads_prompt_or_row(self) -> bool:
        """Whether it depends on more than the response and the reference answer."""
        read = {value for name, value in self.values.items() if name in self.reads}
        return self.reads_columns or self.kind == "trl" or bool(read & _OF_THE_ROW or self.possible_columns)

    @property
    def needs_token_ids(self) -> bool:
        return "completion_ids" in self.required or "completion_ids" in (self.keys or ())

    @property
    def reads_environments(self) -> bool:
        """Whether it looks at the instances of `data.environment`, which only the trainer's process has."""
        return ENVIRONMENTS in self.values and ENVIRONMENTS in self.reads

    @property
    def may_read_environments(self) -> bool:
        """Whether it looks at them, or uses its `**kwargs`, from which a helper might take them."""
        return self.reads_environments or (ENVIRONMENTS in self.values and self.keys is not None)

    def missing_columns(self, present: Collection[str]) -> list[str]:
        """The parameters that need a column, and that none of these names fits."""
        names = {name.lower() for name in present}
        needed = [*self.columns]
        if self.second and self.second.name in self.reads and ANSWER not in names:
            needed.append(self.second.name)
        return [name for name in needed if name in self.required and name.lower() not in names]

    def remarks(self, task: Task) -> Iterator[str]:
        """Where this row leaves room for doubt about what a parameter gets. Each continues the reward's name."""
        if self.second and self.second.name in self.reads and (remark := self.second.remark(task)):
            yield remark
        for name in self.withheld:
            if name in task.columns:
                yield (
                    f"does not get the column `{name}`, since that name counts as an option. For the column, give it "
                    f"a parameter `{name}` without a default."
                )

    def sees_reference(self, task: Task) -> bool:
        """Whether it looks at the answer or a column. If not, it cannot know which responses are right."""
        read = {value for name, value in self.values.items() if name in self.reads}
        asked = {name.lower() for name in (*self.columns, *(self.keys or ()))}
        asked |= read & {EPISODE, ENVIRONMENTS}
        if ENVIRONMENTS in read and task.environments is not None:  # they may hold the solution
            return True
        return bool(read & _REFERENCES or asked & set(map(str.lower, task.columns)))

    def call_for(self, task: Task, response: str) -> Call:
        """The arguments for one response, whose `task` is that of `Task.of_response`."""
        return self._arranged(self._of_response(task, response))

    def call_for_group(self, task: Task, responses: Sequence[str], as_conversations: bool, hooks: Any) -> Call:
        """The arguments for all responses to a prompt. `hooks` has `log_metric`, `log_extra` and `watched`."""
        tasks = [task.of_response(index) for index in range(len(responses))]
        each = [self._of_response(its, response) for its, response in zip(tasks, responses, strict=True)]
        arguments: dict[str, Any] = {name: [single[name] for single in each] for name in each[0]}
        for name, value in self.values.items():
            if value == "trainer_state":
                arguments[name] = task.trainer_state
            elif value in ("log_metric", "log_extra"):
                arguments[name] = getattr(hooks, value)
            elif value == "completion_ids" and task.token_ids is not None:
                arguments[name] = [list(ids) for ids in task.token_ids]
            elif value == "completion_ids" and self.needs_token_ids:
                raise Unavailable("reads `completion_ids`, and these responses came without their tokens")
            elif value == "prompts":
                arguments[name] = [copy.deepcopy(its.messages) if as_conversations else its.question for its in tasks]
            elif value == RESPONSE and as_conversations:
                episodes = task.episodes or map(single_turn, responses)
                arguments[name] = [hooks.watched(copy.deepcopy(as_completion(episode))) for episode in episodes]
            elif value == ENVIRONMENTS and task.environments is not None:
                arguments[name] = list(task.environments)
            elif value == ENVIRONMENTS and name in self.required and name not in arguments:
                raise Unavailable("reads `environments`, and these responses came without a class as data.environment")
        return self._arranged(arguments)

    def _of_response(self, task: Task, response: str) -> dict[str, Any]:
        """The function gets a copy, which it may change."""
        arguments = self._columns(task)
        for name, value in self.values.items():
            if value == RESPONSE:
                arguments[name] = response
            elif value in _FROM_TASK:
                arguments[name] = _FROM_TASK[value](task)
            elif value == EPISODE and task.episodes:
                arguments[name] = task.episodes[0]
            elif value in (EPISODE, ENVIRONMENTS):
                arguments |= {name: single_turn(response)} if value == EPISODE and name in self.required else {}
                arguments |= _cells([name], task.columns)
        if self.second and self.second.choice(task) == "column":
            arguments |= _cells([self.second.name], task.columns)
        elif self.second and self.second.choice(task) == "default":
            del arguments[self.second.name]
        return copy.deepcopy(arguments)

    def _columns(self, task: Task) -> dict[str, Any]:
        columns = task.columns
        if missing := self.missing_columns(columns):
            raise Unavailable(f"takes `{missing[0]}`, which is neither a column of this row nor one of its options")
        taken = {*self.values, *self.parameters, *(_KEPT_FROM_TRL if self.kind == "trl" else ())}
        found = {name: cell for name, cell in columns.items() if self.takes_all_columns and name not in taken}
        return found | _cells(self.columns, columns)

    def _arranged(self, arguments: dict[str, Any]) -> Call:
        return tuple(arguments.pop(name) for name in self.by_position if name in arguments), arguments


def _cells(names: Sequence[str], columns: Mapping[str, Any]) -> dict[str, Any]:
    """The cell for each of these parameters that names a column, in any case."""
    lower = {name.lower(): cell for name, cell in columns.items()}
    return {name: columns.get(name, lower[name.lower()]) for name in names if name.lower() in lower}


def _ground_truth(task: Task) -> Any:
    """As verl passes it: a number, a list or an object stays what it is."""
    verl = task.row.get("reward_model")
    written = verl.get("ground_truth") if isinstance(verl, dict) else task.columns.get("ground_truth")
    if written is None and isinstance(task.row.get("answer"), list | dict):
        return task.row["answer"]
    return task.answer if written is None or isinstance(written, str) else written


def _extra_info(task: Task) -> Any:
    """Rows that were not written for verl have no such column. Their own columns take its place."""
    info = (task.row["extra_info"] or {}) if "extra_info" in task.row else task.columns
    return info | as_extra_info(task.episodes[0]) if task.episodes and isinstance(info, dict) else info


_REFERENCES = {ANSWER, COLUMN_OR_ANSWER, "ground_truth", "row", "extra_info"}
_VERL_COLUMNS = {"data_source", "extra_info"}
_FROM_TASK = {
    ANSWER: lambda task: task.answer,
    COLUMN_OR_ANSWER: lambda task: task.columns.get("ground_truth", task.answer),
    "row": lambda task: task.row,
    "messages": lambda task: task.messages,
    "prompt": lambda task: task.question,
    "trainer_state": lambda task: task.trainer_state,
    "ground_truth": _ground_truth,
    "data_source": lambda task: task.row.get("data_source") or task.source,
    "extra_info": _extra_info,
}
