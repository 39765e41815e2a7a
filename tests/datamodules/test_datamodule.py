import pytest
from PIL import ImageDraw

from omni.datamodules import DatasetSettings, PromptDataModule, RewardSettings
from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.images import ImageFile
from omni.datamodules.media.video import VideoFile
from omni.modules import OmniError
from tests.datamodules.samples import contents, questions, ready, rows, validation


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    data = ready(rows("a", 30), val_fraction=0)
    first, second = (questions(data.stream.take(30)) for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(f"a {n}" for n in range(30))
    assert questions(ready(rows("a", 30), val_fraction=0, shuffle=False).stream.take(2)) == ["a 0", "a 1"]


def test_held_out_rows_are_never_trained_on_and_do_not_depend_on_the_seed(monkeypatch):
    data = ready(rows("a", 100), val_fraction=0.1)
    held, trained = questions(validation(data)), questions(data.stream.take(len(data.stream)))
    assert (len(held), len(trained)) == (13, 87)
    assert len({*held, *trained}) == 100
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    other = ready(rows("a", 100), val_fraction=0.1)
    assert questions(validation(other)) == held
    assert questions(other.stream.take(87)) != trained


def test_named_data_sets_keep_their_own_settings():
    own = DatasetSettings(rows("b", 700), prompt_template="B: {question}", rewards=[RewardSettings("format")])
    data = ready(rows("t", 4), {"A": rows("a", 3), "B": own}, prompt_template="Q: {question}", max_val_prompts=600)
    prompts = validation(data)
    assert [prompt.source for prompt in prompts] == ["A"] * 3 + ["B"] * 600
    assert [text[:4] for text in questions(prompts[2:4])] == ["Q: a", "B: b"]
    assert [p.environment.score(p, ["<answer>x</answer>"])[0].reward for p in prompts[2:4]] == [0, 0.75]


def test_validation_comes_in_batches_that_can_be_rewound():
    first, second = (step.source for step in ready(rows("t", 4), rows("v", 514), max_val_prompts=None).val_dataloader())
    assert (len(first), questions(second.take(3)), second.position) == (512, ["v 512", "v 513"], 2)
    second.position = 1
    assert questions(second.take(3)) == ["v 513"]


def test_a_validation_alone_stores_no_place_in_the_data():
    data = PromptDataModule(rows("a", 40))
    data.setup("validate")
    data.load_state_dict({"position": 9})
    assert (data.state_dict(), len(data.val_rows)) == ({}, 2)


def test_a_folder_with_splits_serves_both(tmp_path):
    rows("train", 5), rows("val", 2), rows("test", 3)
    data = ready(str(tmp_path), {"A": str(tmp_path), "B": DatasetSettings(str(tmp_path), split="test")})
    assert len(data.stream) == 5
    assert questions(validation(data)) == ["val 0", "val 1", "test 0", "test 1", "test 2"]


def test_files_that_may_be_held_out_are_never_trained_on(tmp_path):
    rows("part-0", 2), rows("part-1", 2)
    assert len(ready(str(tmp_path), val_fraction=0).stream) == 4
    rows("eval", 3)
    with pytest.raises(OmniError, match="not numbered shards"):
        ready(str(tmp_path))
    (tmp_path / "train.csv").write_text("question,answer\na,b\n")
    rows("val", 5)
    assert len(ready(str(tmp_path), val_fraction=0).stream) == 1


def test_counting_scenes_show_as_many_shapes_as_the_answer_says():
    prompts = ready("builtin:counting").stream.take(12)
    assert len({prompt.answer for prompt in prompts}) > 3
    for prompt in prompts:
        image, shapes = prompt.images[0].load(), 0
        background = image.getpixel((0, 0))
        for point in ((x, y) for x in range(0, 480, 10) for y in range(0, 320, 10)):
            if image.getpixel(point) != background:
                ImageDraw.floodfill(image, point, background)
                shapes += 1
        assert str(shapes) == prompt.answer


def test_generated_clips_and_sounds_mix_with_pictures():
    prompts = ready({name: f"builtin:{name}" for name in ("colors", "blinks", "beeps")}).stream.take(3)
    assert [contents(prompt)[0][1] for prompt in prompts] == [ImageFile, VideoFile, AudioFile]


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("data/train.jsonl", "does not exist"),
        ("builtin:cats", "builtin:counting"),
        (".", "no data file"),
        ("{a: {pth: a.csv}}", "wrong key or value.*path, split"),
    ],
)
def test_a_wrong_path_is_explained(path, complaint):
    with pytest.raises(OmniError, match=complaint):
        ready(path)
