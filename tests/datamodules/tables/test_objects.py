"""Rows that are given as Python objects are read as the same rows in a file are."""

import copy
import io
import os
import pickle
import threading
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy
import pandas
import PIL.Image
import PIL.ImageFile
import pyarrow
import pytest
import torch
from datasets import Dataset, DatasetDict

from omni.datamodules import DatasetSettings, PromptDataModule, RewardSettings
from omni.datamodules.generated.clips import RATE, mp4, wav
from omni.datamodules.tables import table as tables
from omni.modules import OmniError
from tests import processes
from tests.datamodules.samples import contents, questions, ready, reward, turn, validation, write
from tests.helpers import write_jsonl

FORMS = {
    "list": list,
    "tuple": tuple,
    "Dataset": Dataset.from_list,
    "mapped": lambda rows: datasets.load_from_disk(saved(Dataset.from_list(rows))),
    "DatasetDict": lambda rows: DatasetDict(train=Dataset.from_list(rows)),
    "DataFrame": pandas.DataFrame,
    "DataFrame from Arrow": lambda rows: Dataset.from_list(rows).to_pandas(),
    "Path": lambda rows: Path(write_jsonl("other.jsonl", rows)),
    "folder": lambda rows: Path(saved(Dataset.from_list(rows))),
    "named": lambda rows: {"mine": rows},
    "settings": DatasetSettings,
}
LAYOUTS = {
    "own": lambda n: {"Question": f"{n} + 0.1?", "answer": float(f"{n}.1"), "level": n % 3},
    "TRL": lambda n: {"prompt": [turn("system", "Be brief."), turn("user", f"{n} + 1?")], "solution": str(n + 1)},
    "verl": lambda n: {
        "prompt": [turn("user", f"{n} + 1?")],
        "data_source": "sums",
        "reward_model": {"style": "rule", "ground_truth": str(n + 1)},
        "extra_info": {"index": n},
    },
}


def saved(dataset):
    dataset.save_to_disk("saved")
    return "saved"


def sums(count, start=0):
    return [{"question": f"{n} + 1?", "answer": n + 1} for n in range(start, start + count)]


def image(shade):
    return PIL.Image.new("RGB", (8, 6), (shade, 0, 0))


def shades(prompts):
    return [[part.load().getpixel((0, 0))[0] for part in prompt.images] for prompt in prompts]


def everything(rows, **options):
    return list(PromptDataModule(rows, val_fraction=0, **options).prompts())


def seen(prompts):
    return [(contents(p), p.answer, p.row, [part.name for part in p.environment.parts]) for p in prompts]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_prompts_and_held_out_rows_of_a_file(form, layout):
    rows = list(map(LAYOUTS[layout], range(30)))
    of_file = ready(write_jsonl("rows.jsonl", rows), val_fraction=0.3)
    data = ready(FORMS[form](rows), val_fraction=0.3)
    assert seen(validation(data)) == seen(validation(of_file)) != []
    assert seen(data.stream.take(50)) == seen(of_file.stream.take(50))


def longer(response, answer):
    return len(response) / 10


@pytest.mark.parametrize("given", [longer, [RewardSettings(longer, workers=0)], {"name": longer, "workers": 0}])
def test_prompts_alone_are_graded_by_a_function(given):
    rows = [{"prompt": "Say something."}]
    for prompts in (everything(rows, rewards=given), everything(DatasetSettings(rows, rewards=given))):
        assert reward(prompts[0], "abc") == 0.3


@pytest.mark.parametrize("form", ["list", "Dataset", "DataFrame", "Path", "processed"])
def test_a_reward_gets_the_columns_under_the_data_sets_own_names(form):
    def graded(completions, target, **columns):
        return [100 * target[0] + 10 * columns["Level"][0] + (columns["bonus"][0] or 0)] * len(completions)

    rows = [{"text": "a", "target": 1, "Level": 2, "bonus": 3}, {"text": "b", "target": 4, "Level": 5}]
    given = DatasetSettings(rows, processor=dict) if form == "processed" else FORMS[form](rows)
    options = {"columns": {"question": "text", "answer": "target"}, "rewards": RewardSettings(graded, workers=0)}
    assert [reward(prompt, "") for prompt in everything(given, **options)] == [123, 450]


def test_a_reward_that_takes_a_column_which_the_rows_lack_is_refused_at_the_start():
    def graded(completions, solution, **others):
        return [0] * len(completions)

    ready([{"prompt": "a"}, {"prompt": "b", "solution": "1"}], rewards=graded)
    with pytest.raises(OmniError, match=r"takes `solution`, which is not a column of `val` \(prompt\)"):
        ready([{"prompt": "a", "solution": "1"}], [{"prompt": "b"}], rewards=graded)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.shuffle(seed=1).select(range(3, 40, 2)),
        lambda rows: rows.filter(lambda row: row["answer"] % 3 == 0),
        lambda rows: rows.shuffle(seed=1).map(lambda row: {"answer": -row["answer"]}),
        lambda rows: datasets.concatenate_datasets([rows.select([7, 2]), Dataset.from_list(sums(2, 90))]),
        lambda rows: rows.sort("answer", reverse=True).with_format("torch"),
        lambda rows: rows.with_format("pandas"),
    ],
)
def test_a_dataset_is_read_as_it_now_stands_and_keeps_its_format(change):
    rows = change(datasets.load_from_disk(saved(Dataset.from_list(sums(50)))))
    before = (rows.format, rows._fingerprint)
    expected = [(row["question"], str(row["answer"])) for row in rows.with_format(None)]
    prompts = everything(rows)
    assert list(zip(questions(prompts), (prompt.answer for prompt in prompts), strict=True)) == expected
    assert (rows.format, rows._fingerprint) == before


def test_columns_that_a_format_hides_stay_hidden():
    rows = Dataset.from_list([{"question": "?", "answer": 1, "context": "It is 1."}])
    assert questions(everything(rows.with_format("numpy", ["question", "answer"]))) == ["?"]
    assert "It is 1." in questions(everything(rows.with_format("numpy", ["answer"], output_all_columns=True)))[0]


def test_a_transform_and_then_a_processor_get_the_values_that_the_dataset_gives():
    lock = threading.Lock()  # which cannot be copied

    def transform(batch):
        with lock:
            pairs = zip(batch["image"], batch["label"], strict=True)
            return batch | {"prompt": [f"{picture.mode} {picture.size} {label}" for picture, label in pairs]}

    def darken(row):
        return None if row["label"] else row | {"image": row["image"].point(lambda value: value // 2)}

    features = datasets.Features(image=datasets.Image(mode="RGB"), label=datasets.ClassLabel(names=["cat", "dog"]))
    rows = Dataset.from_dict({"image": [image(100).convert("RGBA"), image(50)], "label": [0, 1]}, features)
    rows.set_transform(transform)
    prompts = everything(rows)
    assert [(p.messages[0].parts[1], p.answer) for p in prompts] == [("RGB (8, 6) 0", "cat"), ("RGB (8, 6) 1", "dog")]
    assert shades(prompts) == [[100], [50]]
    assert shades(everything(DatasetSettings(rows, processor=darken))) == [[50]]


def test_a_faulty_transform_is_named():
    rows = Dataset.from_list(sums(3))
    with pytest.raises(OmniError, match=r"data.train row 1: the transform raised KeyError: 'text'"):
        ready(rows.with_transform(lambda batch: batch["text"]))
    with pytest.raises(OmniError, match="a list for each column"):
        ready(rows.with_transform(lambda batch: {"question": "?", "answer": "1"}))


def test_a_dataset_is_neither_decoded_nor_copied(monkeypatch):
    noise = numpy.random.default_rng(0).integers(0, 255, (60, 64, 64, 3), "uint8")
    rows = Dataset.from_list([row | {"image": PIL.Image.fromarray(p)} for row, p in zip(sums(60), noise, strict=True)])
    rows = rows.shuffle(seed=0)
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda _: pytest.fail("An image was decoded."))
    before = pyarrow.total_allocated_bytes()
    plain, transformed = (ready(given, val_fraction=0.3) for given in (rows, rows.with_transform(lambda batch: batch)))
    assert pyarrow.total_allocated_bytes() - before < rows.data.nbytes / 20
    assert plain.state_dict()["held_out"] == transformed.state_dict()["held_out"]


@pytest.mark.parametrize("form", ["list", "Dataset", "mapped", "folder", "DataFrame"])
@pytest.mark.parametrize("in_conversation", [False, True])
def test_images_arrive_and_decide_what_is_held_out_as_their_files_do(form, in_conversation):
    def row(first, second):
        parts = [{"type": "image", "image": first}, {"type": "image", "image": second}, {"type": "text", "text": "?"}]
        prompt = {"prompt": [turn("user", parts)]} if in_conversation else {"question": "?", "images": [first, second]}
        return prompt | {"answer": 1}

    for shade in range(21):
        image(shade).save(f"{shade}.png")
    of_file = ready(write_jsonl("rows.jsonl", [row(f"{n}.png", f"{n + 1}.png") for n in range(20)]), val_fraction=0.3)
    data = ready(FORMS[form]([row(image(n), image(n + 1)) for n in range(20)]), val_fraction=0.3)
    assert shades(validation(data)) == shades(validation(of_file)) != []
    assert shades(data.prompts()) == shades(of_file.prompts())


@pytest.mark.parametrize("form", ["list", "Dataset", "folder"])
def test_a_prompt_that_was_added_to_a_published_data_set_is_the_one_asked(form):
    row = {"image": image(9), "problem": "How many?", "solution": "<answer>3</answer>"}
    (published,) = everything(FORMS[form]([row]))
    assert "Reason step by step" in published.messages[0].parts[-1]
    (prompt,) = everything(FORMS[form]([row | {"prompt": [turn("system", "Count."), turn("user", "How many?")]}]))
    assert contents(prompt) == [("system", "Count."), ("user", type(prompt.images[0]), "How many?")]
    assert reward(prompt, "3") == 1


def test_an_image_that_datasets_has_stored_without_its_pixels_is_explained():
    def with_chat(row):
        return {"prompt": [turn("user", [{"type": "image", "image": row["image"]}, {"type": "text", "text": "?"}])]}

    rows = Dataset.from_list([{"image": image(9), "answer": 1}])
    assert shades(everything(rows.map(with_chat))) == [[9]]
    with pytest.raises(OmniError, match=r"without its pixels. Keep the image in a column"):
        ready(rows.map(with_chat, remove_columns="image"))


def test_an_opened_image_counts_as_it_is_now_and_is_left_as_it_was():
    image(10).save("a.png")
    image(200).save("b.jpg")
    with PIL.Image.open("a.png") as unread, PIL.Image.open("a.png") as drawn_on, PIL.Image.open("b.jpg") as photo:
        drawn_on.putpixel((0, 0), (99, 0, 0))
        photo.putpixel((0, 0), (7, 0, 0))
        from_bytes = PIL.Image.open(io.BytesIO(Path("a.png").read_bytes()))
        given = [unread, drawn_on, photo, from_bytes, numpy.asarray(image(30))]
        prompts = everything([{"question": "?", "answer": 1, "image": item} for item in given])
        assert shades(prompts) == [[10], [99], [7], [10], [30]]
        assert unread.tile and from_bytes.tile
        assert prompts[0].images[0].name == "a.png"


def test_an_image_that_cannot_be_read_spoils_only_its_row(caplog):
    content = io.BytesIO()
    image(1).save(content, "PNG")
    closed = PIL.Image.open(content)
    closed.close()
    rows = [{"question": "?", "answer": 1, "image": item} for item in (closed, image(5))]
    assert shades(everything(rows, max_bad_fraction=0.5)) == [[5]]
    assert "data.train row 1: cannot read one of its PIL images" in caplog.text


def test_texts_name_files_in_the_current_folder_and_the_programs_own_files_may_lie_anywhere(tmp_path, monkeypatch):
    outside = tmp_path / "outside.png"
    image(1).save(outside)
    image(2).save(write("here/pictures/a.png", b""))
    monkeypatch.chdir("here")

    def with_image(item):
        return [{"question": "?", "answer": 1, "image": item}]

    feature = Dataset.from_list(with_image(str(outside))).cast_column("image", datasets.Image())
    for rows in (with_image(outside), feature, feature.with_transform(lambda batch: batch)):
        assert shades(everything(rows)) == [[1]]
    assert shades(everything(with_image("pictures/a.png"))) == [[2]]
    assert shades(everything(with_image(str(outside)), media_roots=[tmp_path])) == [[1]]
    with pytest.raises(OmniError, match=r"lies outside .* data.media_roots"):
        ready(Dataset.from_list(with_image(str(outside))))
    with pytest.raises(OmniError, match="relative to the current folder"):
        ready(with_image("a.png"))


def test_sounds_and_videos_need_no_decoder_of_datasets():
    sound = wav(numpy.zeros(RATE, "float32"))
    clip = write("clip.mp4", mp4([PIL.Image.new("RGB", (32, 32))] * 3))
    features = datasets.Features(sound=datasets.Audio(), clip=datasets.Video(), question=datasets.Value("string"))
    row = {"sound": {"bytes": sound, "path": None}, "clip": {"bytes": None, "path": str(clip)}, "question": "?"}
    rows = Dataset(pyarrow.Table.from_pylist([row], features.arrow_schema)).add_column("answer", ["1"])
    for given in (rows, rows.with_transform(lambda batch: batch)):
        parts = {part.kind: part for part in everything(given)[0].messages[0].parts if not isinstance(part, str)}
        assert (len(parts["audio"].samples(RATE)), parts["video"].timing()[0]) == (RATE, 3)


def test_the_rows_of_a_list_may_differ_in_keys_and_types():
    answers = {
        "3": 3,
        "three": "three",
        "0.1": numpy.float32(0.1),
        "0.00001": 1e-5,
        "4": numpy.int64(4),
        "5": torch.tensor(5),
        "true": numpy.True_,
        "2024-03-04": datetime(2024, 3, 4),
        '["a", "b"]': ("a", "b"),
        '["c", "d"]': {"d", "c"},
    }
    rows = [{"question": "?", "answer": answer} for answer in answers.values()]
    rows += [{"messages": [turn("user", "Hi")], "Answer": "x", "note": numpy.arange(2)}]
    prompts = everything(rows)
    assert [prompt.answer for prompt in prompts] == [*answers, "x"]
    assert prompts[-1].row["note"] == [0, 1]


def test_a_dataframes_gaps_are_empty_and_its_named_index_is_a_column():
    frame = pandas.DataFrame(
        {"question": ["a", "b"], "answer": numpy.float32([0.1, 2]), "system": pandas.array(["Hi.", None], "string")},
        index=pandas.Index(["x", "y"], name="id"),
    )
    found = [(p.id, p.answer, len(p.messages)) for p in everything(frame)]
    assert found == [("data.train row 1 (id x)", "0.1", 2), ("data.train row 2 (id y)", "2", 1)]


def test_json_features_are_decoded_for_rewards():
    rows = Dataset.from_list([{"question": "?", "answer": a, "tests": a} for a in (1, [2])], on_mixed_types="use_json")
    assert [prompt.row["tests"] for prompt in everything(rows)] == [1, [2]]


def test_a_list_and_a_run_leave_each_other_alone():
    def process(row):
        row["tags"].append("seen")
        return row

    rows = [row | {"tags": []} for row in sums(3)]
    before = copy.deepcopy(rows)
    data = ready(DatasetSettings(rows, processor=process), val_fraction=0)
    assert rows == before
    rows[0]["tags"].append("later")
    rows.pop()
    assert [prompt.row["tags"] for prompt in data.prompts()] == [["seen"]] * 3


def test_a_file_takes_a_function_as_its_processor():
    settings = DatasetSettings(Path(write_jsonl("rows.jsonl", sums(2))), processor=lambda row: row | {"answer": "x"})
    assert [(prompt.source, prompt.answer) for prompt in everything(settings)] == [("rows", "x")] * 2


@pytest.mark.parametrize("form", ["list", "Dataset", "mapped"])
def test_changed_rows_never_meet_an_earlier_result(form, monkeypatch, caplog):
    monkeypatch.setattr(tables, "CACHED_FROM_ROWS", 0)
    monkeypatch.setattr(tables, "CACHED_FROM_BYTES", 0)
    first = ready(FORMS[form](sums(40)), val_fraction=0.3).state_dict()
    data = ready(FORMS[form](sums(40, start=40)), val_fraction=0.3)
    of_file = ready(write_jsonl("rows.jsonl", sums(40, start=40)), val_fraction=0.3)
    assert questions(validation(data)) == questions(validation(of_file))
    data.load_state_dict(first)
    assert "has changed since the checkpoint" in caplog.text


class Checker:
    """An object of the user's, which prints with its address."""


def rows_with_objects():
    return [row | {"image": image(n), "checker": Checker(), "tags": set("abcdef")} for n, row in enumerate(sums(40))]


def test_a_run_resumes_exactly_on_rows_that_were_built_again(caplog):
    first = ready(rows_with_objects(), val_fraction=0.3)
    first.stream.take(11)
    resumed = ready(rows_with_objects(), val_fraction=0.3)
    resumed.load_state_dict(first.state_dict())
    assert resumed.state_dict() == first.state_dict()
    assert "changed" not in caplog.text
    assert [prompt.id for prompt in resumed.stream.take(40)] == [prompt.id for prompt in first.stream.take(40)]


def compare_on_a_rank(expected):
    rank = int(os.environ["LOCAL_RANK"])
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    same = PromptDataModule(rows_with_objects(), val_fraction=0.3)
    shuffled = PromptDataModule(Dataset.from_list(sums(9)).shuffle(seed=rank))
    for data in (same, shuffled):
        data.trainer = SimpleNamespace(world_size=2, is_global_zero=rank == 0, lightning_module=None)
    same.setup("fit")
    assert ([prompt.id for prompt in same.stream.take(9)], same.state_dict()) == expected
    with pytest.raises(OmniError, match="The ranks have different rows for `train`"):
        shuffled.setup("fit")


@pytest.mark.slow
def test_ranks_that_build_the_same_rows_agree_and_others_are_refused():
    data = ready(rows_with_objects(), val_fraction=0.3)
    expected = ([prompt.id for prompt in data.stream.take(9)], data.state_dict())
    assert processes.finish(processes.start(compare_on_a_rank, expected, ranks=2)) == 0


@pytest.mark.parametrize("form", ["list", "mapped"])
def test_a_module_that_is_set_up_can_be_sent_to_a_spawned_rank(form):
    data = ready(FORMS[form]([row | {"image": image(n)} for n, row in enumerate(sums(5))]), val_fraction=0)
    assert shades(pickle.loads(pickle.dumps(data)).prompts()) == [[n] for n in range(5)]


def splits(**starts):
    return DatasetDict({name: Dataset.from_list(sums(2, start)) for name, start in starts.items()})


@pytest.mark.parametrize(
    ("train", "options", "validated"),
    [
        (splits(test=20, train=0, validation=10), {}, sums(2, 10)),
        (splits(train=0, dev=10), {}, sums(2, 10)),
        (splits(train=0, validation=10), {"val_fraction": 0}, []),
        (splits(train=0, validation=10), {"val": sums(1, 30)}, sums(1, 30)),
        (splits(train=0, test=20), {}, []),
        (splits(other=0), {"val": splits(train=0, validation=10)}, sums(2, 10)),
        (DatasetSettings(splits(train=20, validation=0), split="validation"), {}, []),
        ({"a": DatasetSettings(splits(train=0, val=10), columns={"question": "question"})}, {}, sums(2, 10)),
    ],
)
def test_a_datasetdict_gives_its_validation_split_but_never_its_test_split(train, options, validated):
    data = ready(train, **options)
    assert questions(data.prompts()) == [row["question"] for row in sums(2)]
    assert questions(validation(data)) == [row["question"] for row in validated]


def test_each_row_of_several_objects_has_an_id_of_its_own(caplog):
    data = ready({"a": sums(1), "b": Dataset.from_list(sums(1, 1))}, {"a": sums(1, 2)})
    ids = [prompt.id for split in ("train", "validation") for prompt in data.prompts(split)]
    assert ids == ["data.train.a row 1", "data.train.b row 1", "data.val.a row 1"]
    assert not [record for record in caplog.records if record.levelname == "WARNING" and "training" in record.message]
    ready(sums(3), sums(3, 2))
    assert "1 of the 3 validation rows of `val` repeat a training row" in caplog.text


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_few_rows_fill_steps_with_the_defaults(count):
    for start in range(0, 200, 10):
        data = ready(sums(count, start))
        (step,) = data.train_dataloader()
        assert len(step.source.take(step.size)) == 8
        assert len(data.stream) + len(validation(data)) == count


SECRET = [{"question": "SECRET", "answer": "SECRET"}] * 3


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (lambda: Dataset.from_list(SECRET).to_iterable_dataset(), r"data.val is a stream.*list\(stream.take"),
        (lambda: (row for row in SECRET), r"of type generator.*give `list\(rows\)`"),
        (lambda: ["SECRET"], "a list of str, not of dicts. For prompts"),
        (lambda: [[turn("user", "SECRET")]], "a list of list, not of dicts. For prompts"),
        (lambda: [Dataset.from_list(SECRET)], "For several data sets, name each"),
        (lambda: [*SECRET, "SECRET"], "data.val row 4 is of type str, not a dict"),
        (lambda: {"question": ["SECRET"], "answer": numpy.ones(1)}, r"Dataset.from_dict\(columns\)"),
        (lambda: SECRET[0], "looks like a single row"),
        (lambda: {"a": 4}, "data.val.a is of type int"),
        (lambda: {"a": {"path": "SECRET"}}, "data.val.a is a dict, and not rows"),
        (lambda: {"train": SECRET, "test": SECRET}, "look like splits"),
        (lambda: [], "data.val has no rows"),
        (lambda: {"a": SECRET, "b": []}, "data.val.b has no rows"),
        (lambda: Dataset.from_list(SECRET).select([]), "data.val has no rows"),
        (pandas.DataFrame, "data.val has no rows"),
        (lambda: splits(train=0, test=2), r'no split `validation`, only: train, test.*rows\["test"\]'),
        (lambda: DatasetSettings(SECRET, split="test"), "not a DatasetDict, so it has no split `test`"),
        (lambda: DatasetSettings(SECRET, subset="main"), "no subset `main`"),
        (lambda: [{"question": "SECRET", "Question": "SECRET"}], "same column twice"),
        (lambda: [{"text": "SECRET", "result": 1}], "as in columns={'question': 'text', 'answer': 'result'}"),
    ],
)
def test_what_is_not_rows_is_refused_without_showing_it(given, complaint):
    with pytest.raises(OmniError, match=complaint) as refusal:
        ready(sums(2), given())
    assert "SECRET" not in str(refusal.value)
