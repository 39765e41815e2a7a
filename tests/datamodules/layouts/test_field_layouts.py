"""The layouts that people bring along. All rows and their right readings are model-labelled."""

import base64
import csv
import json
import logging
import random
import re
import shlex
from pathlib import Path

import PIL.Image
import pytest
import yaml

from omni.datamodules import DatasetSettings, PromptDataModule, RewardSettings
from omni.datamodules.generated.clips import beeps, mp4, wav
from omni.modules import OmniError
from tests.datamodules.samples import reward, turn, write, write_parquet
from tests.helpers import encoded_image, write_jsonl

COLORS = {(255, 0, 0): "red", (0, 0, 255): "blue"}
RED = encoded_image(PIL.Image.new("RGB", (16, 16), "red"))
BLUE = encoded_image(PIL.Image.new("RGB", (16, 16), "blue"))
ASKED = {"question": "Why?", "answer": "7"}
DRINKS = "Which?\nA. milk\nB. water"


@pytest.fixture(autouse=True)
def _media():
    write("red.png", RED)
    write("blue.png", BLUE)
    write("my pictures/very red.PNG", RED)
    write("unnamed", BLUE)
    write("clip.mp4", mp4([PIL.Image.new("RGB", (16, 16))] * 2))
    write("beep.wav", wav(beeps(random.Random(0))[0]))


def write_csv(path, rows):
    """As pandas does: a list is written as Python prints it."""
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read(rows, writer=write_jsonl, **options):
    path = writer({write_jsonl: "rows.jsonl", write_csv: "rows.csv", write_parquet: "rows.parquet"}[writer], rows)
    return list(PromptDataModule(str(path), val_fraction=0, max_bad_fraction=0, **options).prompts())


def shown(prompt):
    """The conversation on one line, with a picture's colour, or the kind of other media, in brackets."""

    def text(part):
        if isinstance(part, str):
            return part
        return f"[{COLORS[part.load().getpixel((0, 0))] if part.kind == 'image' else part.kind}]"

    return " | ".join(f"{message.role}: {''.join(map(text, message.parts))}" for message in prompt.messages)


def advised(text, number=0):
    """The mapping of a `--data.columns` flag in a message."""
    flag = re.findall(r"--data\.columns '[^']*'", str(text))[number]
    return yaml.safe_load(shlex.split(flag)[1])


def shared(speaker, value):
    return {"from": speaker, "value": value}


LAYOUTS = {
    "TRL": ({"prompt": "Why?", "solution": "7"}, "user: Why?"),
    "TRL, conversation": (
        {"prompt": [turn("system", "Be brief."), turn("user", "Why?")], "completion": [turn("assistant", "7")]},
        "system: Be brief. | user: Why?",
    ),
    "TRL, mapped beside the raw question": (
        {**ASKED, "prompt": [turn("system", "Use tags."), turn("user", "Why?")]},
        "system: Use tags. | user: Why?",
    ),
    "a question beside another prompt": ({**ASKED, "prompt": [turn("user", "Hi")]}, "user: Why?"),
    "words under the names of lists": ({**ASKED, "history": "A fever.", "tools": ["saw"]}, "user: Why?"),
    "LLaVA-Video": ({"question": "<image>Why?", "video": "clip.mp4", "answer": "7"}, "user: [video]Why?"),
    "a mask without a marker": (
        {"question": "<image>Why?", "image": "red.png", "mask": "blue.png", "source": "a.mp4", "answer": "7"},
        "user: [red]Why?",
    ),
    "TRL, preference": ({"prompt": "Why?", "chosen": "7", "rejected": "8"}, "user: Why?"),
    "EasyR1": ({"problem": "<video>Why?", "videos": ["clip.mp4"], "answer": "7"}, "user: [video]Why?"),
    "verl": (
        {"prompt": [turn("user", "Why?")], "system": "Be brief.", "reward_model": {"ground_truth": "7"}},
        "system: Be brief. | user: Why?",
    ),
    "ms-swift": (
        {"messages": [turn("user", "<image>Why?")], "images": ["red.png"], "solution": "<answer> 7 </answer>"},
        "user: [red]Why?",
    ),
    "ms-swift, query": (
        {"system": "S", "query": "<img>red.png</img>Why?", "response": "7", "history": [["Hi", "Hello"]]},
        "system: S | user: Hi | assistant: Hello | user: [red]Why?",
    ),
    "ms-swift, exchanges": (
        {"conversation": [{"human": "Hi", "assistant": "Hello"}, {"human": "Why?", "assistant": "7"}]},
        "user: Hi | assistant: Hello | user: Why?",
    ),
    "Alpaca": ({"instruction": "Add.", "input": "3 and 4", "output": "7"}, "user: Add.\n3 and 4"),
    "Alpaca, no input": ({"instruction": "Why?", "input": "", "output": "7"}, "user: Why?"),
    "ShareGPT": (
        {
            "conversations": [shared("system", "S"), shared("human", "<audio>Why?"), shared("gpt", "7")],
            "wav": "beep.wav",
        },
        "system: S | user: [audio]Why?",
    ),
    "LLaVA": (
        {"image": "red.png", "conversations": [shared("Human", "<image>\nWhy?"), shared("GPT", "7")]},
        "user: [red]\nWhy?",
    ),
    "a list for each key": ({"conversations": {"from": ["human", "gpt"], "value": ["Why?", "7"]}}, "user: Why?"),
    "LLaMA-Factory's parts": (
        {"messages": [turn("user", [{"type": "image_url", "value": "red.png"}, {"type": "text", "value": "Why?"}])]}
        | {"answer": "7"},
        "user: [red]Why?",
    ),
    "GSM8K": ({"question": "Why?", "answer": "3 + 4 = <<3+4=7>>7\n#### 7"}, "user: Why?"),
    "SQuAD": (
        {"context": "It is 7.", "question": "Why?", "answers": {"text": ["seven", "7"], "answer_start": [6, 6]}},
        "user: It is 7.\n\nWhy?",
    ),
    "VQA": ({"question": "Why?", "answers": [{"answer": "6"}, {"answer": "7"}]}, "user: Why?"),
    "a context that the question has": ({**ASKED, "hint": "Why"}, "user: Why?"),
    "a label": ({"question": "Why?", "label": 7}, "user: Why?"),
    "a label beside a reply": ({"messages": [turn("user", "Why?"), turn("assistant", "7")], "label": 3}, "user: Why?"),
}


@pytest.mark.parametrize("writer", [write_jsonl, write_parquet])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, writer):
    row, expected = LAYOUTS[name]
    (prompt,) = read([row], writer)
    assert shown(prompt) == expected
    if name != "verl":  # whose reward starts a process
        assert [reward(prompt, f"<answer>{number}</answer>") for number in (7, 8)] == [1, 0]


@pytest.mark.parametrize("name", ["TRL, conversation", "ms-swift", "ms-swift, query", "ShareGPT", "LLaVA"])
def test_lists_in_a_csv_file_are_read_as_pandas_writes_them(name):
    row, expected = LAYOUTS[name]
    assert [shown(prompt) for prompt in read([row], write_csv)] == [expected]


@pytest.mark.parametrize("form", ["{}", "#### {}", "\\boxed{{{}}}", "The answer is {}.", "<answer>{}</answer>"])
def test_rows_in_the_layout_of_gsm8k_need_no_option(form):
    worked = "Each box holds 9 * 12 = <<9*12=108>>108 pens.\nTen hold 108 * 10 = <<108*10=1080>>1,080.\n#### 1,080"
    (prompt,) = read([{"question": "How many pens?", "answer": worked}])
    assert [reward(prompt, form.format(number)) for number in ("1080", "1,080", "108", "1081")] == [1, 1, 0, 0]


def test_a_cell_that_starts_like_messages_is_never_the_prompt():
    indented = json.dumps([turn("user", "Why?")], indent=1)
    assert shown(*read([{"messages": indented, "answer": 7}], write_csv)) == "user: Why?"
    with pytest.raises(OmniError, match="`messages` is not JSON"):
        read([{"messages": "[{'role': 'user', 'content': 'cut o", "answer": 7}], write_csv)


def test_what_messages_hold_beside_their_content():
    earlier = {**turn("assistant", "Blue."), "reasoning_content": "Hm."}
    messages = [
        {**turn("user", "Color?"), "images": ["blue.png"]},
        earlier,
        turn("user", ["Why?", {"image": "red.png"}]),
    ]
    (prompt,) = read([{"messages": messages, "answer": 7}])
    assert shown(prompt) == "user: [blue]Color? | assistant: <think>\nHm.\n</think>\n\nBlue. | user: Why?[red]"
    with pytest.raises(OmniError, match="has `words` but no `text`"):
        read([{"messages": [turn("user", [{"type": "text", "words": "Why?"}])], "answer": 7}])


@pytest.mark.parametrize("spelled", [list, json.dumps])
def test_tools_go_to_the_chat_template(spelled):
    tools = [{"type": "function", "function": {"name": "add"}}]
    assert read([{**ASKED, "tools": spelled(tools)}])[0].template_kwargs == {"tools": tools}
    assert read([{**ASKED, "tools": spelled(tools)}], columns={"tools": None})[0].template_kwargs == {}


def test_slots_are_filled_from_the_objects():
    messages = [turn("user", "Where is the <ref-object>?"), turn("assistant", "<bbox>")]
    (prompt,) = read([{"messages": messages, "objects": {"ref": ["cat"], "bbox": [[1, 2, 3, 4]]}}])
    assert (shown(prompt), prompt.response) == ("user: Where is the cat?", "[1, 2, 3, 4]")


@pytest.mark.parametrize("column", ["label", "kto_tag"])
def test_replies_that_are_marked_as_bad_are_left_out(column, caplog):
    caplog.set_level(logging.INFO, "omni")
    rows = [{"prompt": "6 x 7?", "completion": reply, column: reply == "42"} for reply in ("44", "42")]
    assert [prompt.response for prompt in read(rows)] == ["42"]
    assert f"Left out: 1 rows, since `{column}`" in caplog.text


def test_supervised_training_gets_the_whole_solution_or_the_first_accepted_answer():
    worked, several = read([{"question": "?", "answer": "So.\n#### 7"}, {"question": "!", "answer": ["red", "rot"]}])
    assert (worked.answer, several.response) == ("So.\n#### 7", "red")
    assert [reward(several, text) for text in ("red", "rot", "blue")] == [1, 1, 0]


@pytest.mark.parametrize(
    "columns",
    [
        {"options": ["milk", "water"], "answer": "B"},
        {"options": "['milk', 'water']", "answer": "B"},
        {"choices": ["A. milk", "B. water"], "answer": "B"},
        {"choices": {"label": ["A", "B"], "text": ["milk", "water"]}, "answerKey": "B"},
        {"A": "milk", "B": "water", "C": None, "answer": "B"},
        {"option_1": "milk", "option_2": "water", "answer": "B"},
        {"answerA": "milk", "answerB": "water", "label": "2"},
        {"options": ["milk", "water"], "gold": [2]},
        {"choices": ["milk", "water"], "answer_index": 1},
        {"choices": ["milk", "water"], "answer": 2},
        {"question": DRINKS, "options": ["milk", "water"], "answer": "B"},
    ],
)
def test_choices_are_shown_once_with_their_letters(columns):
    (prompt,) = read([{"question": "Which?", **columns}])
    assert shown(prompt) == f"user: {DRINKS}"
    assert [reward(prompt, text) for text in ("B", "Answer: (B)", "water", "A", "milk")] == [1, 1, 1, 0, 0]


def test_choices_have_no_letters_if_the_answer_is_a_text_and_open_questions_have_none():
    rows = [
        {"question": "Which?", "choices": ["milk", "water"], "answer": "water"},
        {"question": "Milk or water: milk, water?", "choices": ["milk", "water"], "answer": "water"},
        {"question": "How many?", "choices": [1, 0], "answer": 0},
        {**ASKED, "choices": None},
    ]
    assert [shown(prompt).removeprefix("user: ") for prompt in read(rows)] == [
        "Which?\nChoices:\n- milk\n- water",
        "Milk or water: milk, water?",
        "How many?\nChoices:\n- 1\n- 0",
        "Why?",
    ]


def test_choices_turn_a_published_layout_into_own_rows():
    (prompt,) = read([{"images": ["red.png"], "problem": "Which?", "choices": ["milk", "water"], "answer": "B"}])
    assert (shown(prompt), reward(prompt, "B")) == (f"user: [red]{DRINKS}", 1)


def test_numbered_answers_count_from_where_the_whole_column_does():
    def rows(*answers):
        return [{"question": "Which?", "choices": ["x", "y", "z"], "answer": answer} for answer in answers]

    assert [prompt.answer for prompt in read(rows(1, 0))] == ["B", "A"]
    assert [prompt.answer for prompt in read(rows(1, 3))] == ["A", "C"]
    assert [prompt.answer for prompt in read(rows(1, 0, "C"))] == ["B", "A", "C"]
    with pytest.raises(OmniError, match="line 3: its `answer` is -1, but its choices count from 0 to 2"):
        read(rows(1, 0, -1))
    with pytest.raises(OmniError, match="whether the first is 0 or 1") as error:
        read(rows(1, 2))
    assert [prompt.answer for prompt in read(rows(1, 2), columns=advised(error.value, 0))] == ["B", "C"]
    assert [prompt.answer for prompt in read(rows(1, 2), columns=advised(error.value, 1))] == ["A", "B"]


def test_choices_that_the_question_numbers_keep_their_numbers():
    (prompt,) = read([{"question": "1) cat or 2) dog?", "options": ["cat", "dog"], "answer": 2}])
    assert (shown(prompt), reward(prompt, "2"), reward(prompt, "1")) == ("user: 1) cat or 2) dog?", 1, 0)


def test_the_keys_beside_a_mapped_one_are_accounted_for(caplog):
    rows = [{"question": {"stem": "Which?", "choices": ["milk", "water"]}, "answer": "B"}]
    read(rows, columns={"question": "question.stem"})
    assert shown(*read(rows, columns=advised(caplog.text))) == f"user: {DRINKS}"


def test_a_column_that_may_give_the_answer_away_is_warned_of_and_never_suggested(caplog):
    rows = [{**ASKED, "image": "red.png", "mask": "blue.png", "hint": "Odd.", "solution": "3 + 4", "copy": "7"}]
    assert shown(*read(rows)) == "user: [red][blue]Odd.\n\nWhy?"
    assert "also shown the columns `hint`, `mask`" in caplog.text
    assert advised(caplog.text, 0) == {"unused": ["solution", "copy"]}
    assert shown(*read(rows, columns=advised(caplog.text, 1))) == "user: [red]Why?"


def test_a_list_may_be_one_answer(caplog):
    caplog.set_level(logging.INFO, "omni")
    rows = [{"question": "Sort b, a.", "answer": ["a", "b"]}]
    assert reward(*read(rows), "a") == 1
    (prompt,) = read(rows, columns=advised(caplog.text))
    assert ([reward(prompt, text) for text in ("a", '["a", "b"]')], prompt.response) == ([0, 1], '["a", "b"]')


def test_columns_that_only_look_like_choices_stay_out_of_the_prompt():
    assert shown(*read([{**ASKED, "a": 3, "b": 4, "options": {"tolerance": 0.1}}])) == "user: Why?"


@pytest.mark.parametrize(
    ("columns", "media"),
    [
        *(({name: "red.png"}, "[red]") for name in ("file_name", "path", "figure", "Bild", "image_path")),
        ({"scan": "my pictures\\very red.PNG"}, "[red]"),
        ({"shot": "unnamed"}, "[blue]"),
        ({"meta": {"source": "x", "frame": "red.png"}}, "[red]"),
        ({"media": ["red.png", "clip.mp4", "beep.wav"]}, "[red][video][audio]"),
        ({"png": base64.b64encode(RED).decode()}, "[red]"),
        ({"image": "red.png", "image2": "blue.png"}, "[red][blue]"),
        ({"image_2": "blue.png", "image_10": "red.png", "image_1": "blue.png", "image_3": None}, "[blue][blue][red]"),
        ({"before": "blue.png", "after": "red.png"}, "[blue][red]"),
        ({"image": "red.png", "image_path": "my pictures/very red.PNG"}, "[red]"),
        ({"image": "red.png", "source_file": "elsewhere/17.jpg", "url": "https://example.org/17.jpg"}, "[red]"),
        ({"note": "as in figure red.png"}, ""),
    ],
)
def test_media_are_known_by_their_values(columns, media):
    assert shown(*read([{**ASKED, **columns}])) == f"user: {media}Why?"


def test_stored_media_are_known_by_their_content():
    stored = {"decoded_image": {"bytes": BLUE, "path": None}, "speech": Path("beep.wav").read_bytes()}
    (prompt,) = read([{**ASKED, "image": "images/1.jpg", **stored}], write_parquet)
    assert shown(prompt) == "user: [blue][audio]Why?"


def test_a_column_may_be_filled_in_the_last_row_only_or_hold_several_kinds():
    rows = [{**ASKED, "image": "red.png"}] * 50 + [{**ASKED, "other": "blue.png"}, {**ASKED, "other": "clip.mp4"}]
    assert [shown(prompt) for prompt in read(rows)[-3:]] == [f"user: [{kind}]Why?" for kind in ("red", "blue", "video")]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is <image 2> like <image 1>?", "Is [blue] like [red]?"),
        ("Look at <image 2>.", "[red][blue]Look at <image 2>."),
        ("<image 1><image> <image 2><image>", "<image 1>[red] <image 2>[blue]"),
        ("What is \\<image> in SVG?", "[red][blue]What is <image> in SVG?"),
    ],
)
def test_numbered_markers_and_a_marker_as_text(question, expected):
    row = {"question": question, "answer": 7, "image_1": "red.png", "image_2": "blue.png"}
    assert shown(*read([row])) == shown(*read([row], columns={"images": "image_1"})) == f"user: {expected}"


def test_media_beside_messages():
    row = {"messages": [turn("user", "Why?")], "answer": 7, "image_path": "red.png"}
    assert shown(*read([row])) == "user: [red]Why?"
    row["messages"] = [turn("user", [{"type": "image", "image": "red.png"}, "Why?"])]
    assert shown(*read([row])) == "user: [red]Why?"
    with pytest.raises(OmniError, match="both in its messages and in `image_path`"):
        read([{**row, "image_path": "blue.png"}])


def test_what_a_reward_may_need_in_secret_is_left_to_it_and_the_user_is_told(caplog):
    write("mine.py", "def overlap(response, answer, row):\n    return float(row['mask'] == 'blue.png')\n")
    rewards = [RewardSettings("mine.py:overlap", workers=0)]
    rows = [{**ASKED, "image": "red.png", "mask": "blue.png", "hint": "Seven.", "margin": 2}]
    (prompt,) = read(rows, rewards=rewards)
    assert (shown(prompt), reward(prompt, "")) == ("user: [red]Why?", 1)
    assert "not shown the columns `mask`, `hint`." in caplog.text
    assert shown(*read(rows, rewards=rewards, columns=advised(caplog.text))) == "user: [red][blue]Why?"


def test_the_advice_on_an_unused_column_works(caplog):
    rows = [{**ASKED, "Table Text": "3 | 4"}]
    assert shown(*read(rows)) == "user: Why?"
    warning = caplog.text
    caplog.clear()
    assert shown(*read(rows, columns=advised(warning, 0))) == "user: 3 | 4\n\nWhy?"
    assert shown(*read(rows, columns=advised(warning, 1))) == "user: Why?"
    assert "not shown" not in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"Frage": "Why?", "no": "7"},
        {"dialog": [shared("human", "Why?")], "gold": "7"},
        {"question": "Why?", "result": "7"},
        {"question": {"stem": "Why?", "id": 3}, "answer": "7"},
        {"texts": [{"user": "Why?", "assistant": "7"}]},
        {"question": "Why?", "answer": {"value": "7", "unit": "m"}},
        {**ASKED, "image_id": 17},
        {**ASKED, "page": "gone.png"},
        {**ASKED, "choices": "milk; water"},
    ],
)
def test_the_advice_in_a_refusal_works(row):
    with pytest.raises(OmniError) as error:
        read([row])
    (prompt,) = read([row], columns=advised(error.value))
    assert (shown(prompt), prompt.answer) == ("user: Why?", "7")


def test_several_columns_in_one_role():
    row = {"title": "T", "body": "B", "left": "blue.png", "right": "red.png", "mask": "red.png", "x": 7, "y": "seven"}
    (prompt,) = read([row], columns={"question": ["title", "body"], "images": ["right", "left"], "answer": ["x", "y"]})
    assert (shown(prompt), reward(prompt, "7"), reward(prompt, "seven")) == ("user: [red][blue]T\nB", 1, 1)


def test_the_columns_and_the_system_prompt_of_all_data_sets():
    train = write_jsonl("train.jsonl", [{"frage": "Why?", "answer": 7, "system": "Be brief."}])
    val = {"plain": write_jsonl("val.jsonl", [ASKED]), "own": DatasetSettings(train, system_prompt="")}
    data = PromptDataModule(train, val, columns={"question": "frage"}, system_prompt="Count.")
    assert [shown(prompt) for prompt in (*data.prompts(), *data.prompts("validation"))] == [
        "system: Count.\n\nBe brief. | user: Why?",
        "system: Count. | user: Why?",
        "system: Be brief. | user: Why?",
    ]
    val = "val.jsonl"
    assert list(PromptDataModule("val.jsonl", train, columns={"question": "frage"}).prompts("validation"))
    for other in (None, val):
        with pytest.raises(OmniError, match="from `frgae`"):
            PromptDataModule("val.jsonl", other, columns={"context": "frgae"}).setup("fit")


@pytest.mark.parametrize("column", ["question", "answer", "response", "system"])
def test_half_a_character_makes_a_bad_row(column):
    with pytest.raises(OmniError, match=r"line 1: .*\\ud83d"):
        read([{**ASKED, column: "cut \ud83d"}])


def test_rows_that_look_unintended_are_named(caplog):
    read([{"question": "Why?", "answer": "#N/A"}, {"question": "Which?", "options": ["x", "y"], "answer": "C"}])
    assert re.search(r"line 1: its answer is #N/A.*\n.*line 2: its answer is C, but its choices are A, B", caplog.text)


def test_gym_rows_get_a_reward_that_reads_the_form_that_they_ask_for():
    def gym(text, **columns):
        return [{"responses_create_params": {"input": text}, **columns}]

    (prompt,) = read(gym(f"{DRINKS}\nEnd with Answer: X", options=[{"A": "milk"}, {"B": "water"}], expected_answer="B"))
    assert [reward(prompt, f"Both are wet.\nAnswer: {letter}") for letter in "BA"] == [1, 0]
    with pytest.raises(OmniError, match=r"asks for </point>.*Set data\.rewards"):
        read(gym("Reply as <point>x, y</point>.", expected_answer="0.1,0.5"))


def test_no_value_in_any_column_crashes_the_reading():
    rng = random.Random(0)
    names = "question messages prompt answer answers response options choices a b images image_1 path videos system"
    names = [*names.split(), "history", "tools", "context", "label", "objects", "id", "answer_index"]
    keys = [
        "role",
        "content",
        "from",
        "value",
        "text",
        "type",
        "image",
        "path",
        "bytes",
        "label",
        "human",
        "ref",
        "bbox",
        "data",
        "images",
    ]
    leaves = [
        None,
        True,
        0,
        1.5,
        "",
        " ",
        "user",
        "text",
        "A",
        "red.png",
        "<image>",
        "<bbox>",
        "[",
        "[{'",
        "{}",
        "\ud83d",
    ]

    def value(depth):
        if depth == 0 or rng.random() < 0.4:
            return rng.choice(leaves)
        if rng.random() < 0.5:
            return [value(depth - 1) for _ in range(rng.randint(0, 3))]
        return {key: value(depth - 1) for key in rng.sample(keys, rng.randint(0, 3))}

    usable = 0
    for _ in range(400):
        row = ASKED | {name: value(3) for name in rng.sample(names, 2)}
        try:
            usable += len(read([ASKED, row])) == 2
        except OmniError:
            continue
    assert 100 < usable < 400
