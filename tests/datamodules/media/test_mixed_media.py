"""Videos and sounds in rows, and the forms in which OpenAI's APIs and NeMo Gym write rows."""

import base64
import json
import wave
from pathlib import Path

import av
import numpy
import pytest

from omni.datamodules import RewardSettings
from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.images import ImageFile
from omni.datamodules.media.video import VideoFile, VideoFrames
from omni.modules import OmniError
from tests.datamodules.samples import contents, opened, reward, turn, write, write_parquet
from tests.helpers import picture, write_jsonl

TEXT = {"type": "input_text", "text": "What?"}
CHOICE = {"options": [{"A": "milk"}, {"B": "water"}], "expected_answer": "B"}


@pytest.fixture(autouse=True)
def _files():
    for number in range(2):
        write(f"data/{number}.png", picture(number)._data)
    with wave.open("data/a b.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    with av.open("data/clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=5, width=32, height=32)
        for _ in range(3):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(numpy.zeros((32, 32, 3), numpy.uint8), format="rgb24")))
        clip.mux(stream.encode())


def one(row, **settings):
    return opened(write_jsonl("data/rows.jsonl", [row]), **settings)[0]


def gym(*parts, request=None, **columns):
    request = {"input": [turn("user", [*parts, TEXT])], **(request or {})}
    return {"responses_create_params": request, "expected_answer": "4", **columns}


def in_base64(name):
    return base64.b64encode(Path("data", name).read_bytes()).decode()


def measured(part):
    return (
        part.timing() if hasattr(part, "timing") else part.size() if hasattr(part, "size") else len(part.samples(8000))
    )


@pytest.mark.parametrize(
    ("question", "parts"),
    [
        ("<audio> with <video><image>?", (AudioFile, " with ", VideoFile, ImageFile, "?")),
        ("Hear <audio>", (ImageFile, VideoFile, "Hear ", AudioFile)),
        ("<video_1>: see <video_1>", (ImageFile, AudioFile, VideoFile, ": see video 1")),
    ],
)
def test_each_kind_goes_to_its_own_markers(question, parts):
    row = {"question": question, "answer": 1, "image": "0.png", "videos": ["clip.mp4"], "audio": "a b.wav"}
    assert contents(one(row)) == [("user", *parts)]


def test_html_stays_text_unless_the_data_set_has_such_media():
    row = {"question": "<video> or <audio>?", "answer": 1}
    assert contents(one(row)) == [("user", "<video> or <audio>?")]
    with pytest.raises(OmniError, match="1 video markers but the row has 0 videos"):
        one({**row, "videos": []})


def test_the_row_or_the_video_chooses_the_sound_track():
    write("data/rows.csv", "question,answer,video,use_audio_in_video\n?,1,clip.mp4,TRUE\n?,1,clip.mp4,\n")
    assert [p.messages[0].parts[0].sound is not None for p in opened("data/rows.csv")] == [True, False]
    videos = ["clip.mp4", {"path": "clip.mp4", "use_audio_in_video": False}]
    first, second, _ = (
        one({"question": "?", "answer": 1, "videos": videos, "use_audio_in_video": True}).messages[0].parts
    )
    assert (type(first.sound), second.sound) == (AudioFile, None)


def test_extracted_frames_are_videos():
    videos = [["0.png", "1.png", "0.png"], {"video": ["0.png", "1.png"], "fps": 2.5}]
    *listed, _ = one({"question": "?", "answer": 1, "videos": videos}).messages[0].parts
    assert [video.timing() for video in listed] == [(3, 1), (2, 2.5)]
    still = {"type": "input_image", "image_url": "0.png"}
    frames = [{**still, "_is_video_frame": True, "_video_source": source} for source in "aab"]
    prompt = one(gym(*frames, still))
    assert contents(prompt) == [("user", VideoFrames, VideoFrames, ImageFile, "What?")]
    assert [measured(part) for part in prompt.messages[0].parts[:2]] == [(2, 1), (1, 1)]


@pytest.mark.parametrize("form", ["gym", "chat"])
def test_every_way_to_name_a_source(form):
    clip, sound = Path("data/clip.mp4").absolute(), Path("data/a b.wav").absolute()
    parts = [
        {"type": "input_image", "image_url": f"data:image/bmp;base64,{in_base64('0.png')}", "detail": "auto"},
        {"type": "image_url", "image_url": {"url": "1.png"}},
        {"type": "input_video", "video_url": str(clip)},
        {"type": "video_url", "video_url": {"url": clip.as_uri()}},
        {"type": "video", "video": {"path": "clip.mp4"}},
        {"type": "input_video", "video_url": f"data:video/mp4;base64,{in_base64('clip.mp4')}"},
        {"type": "input_audio", "input_audio": {"data": in_base64("a b.wav"), "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": sound.as_uri()}},
    ]
    prompt = one(gym(*parts) if form == "gym" else {"messages": [turn("user", [*parts, TEXT])], "expected_answer": "4"})
    assert [measured(part) for part in prompt.messages[0].parts[:-1]] == [(96, 64)] * 2 + [(3, 5)] * 4 + [800] * 2
    assert prompt.answer == "4"
    assert not any(in_base64(name)[:40] in json.dumps(prompt.row) for name in ("0.png", "clip.mp4", "a b.wav"))


def test_parquet_may_embed_videos_and_sounds():
    stored = {
        kind: {"bytes": Path("data", name).read_bytes()} for kind, name in (("video", "clip.mp4"), ("audio", "a b.wav"))
    }
    (prompt,) = opened(write_parquet("rows.parquet", [{"question": "?", "answer": "1", **stored}]))
    assert [measured(part) for part in prompt.messages[0].parts[:2]] == [(3, 5), 800]


@pytest.mark.parametrize("write_rows", [write_jsonl, write_parquet])
def test_gym_rows_bring_their_own_grader_and_template_arguments(write_rows):
    video = {"type": "input_video", "video_url": "clip.mp4"}
    thinking = {"metadata": {"chat_template_kwargs": {"enable_thinking": False}}}
    rows = [
        gym(video, request=thinking, **CHOICE, agent_ref={"name": "mcqa_simple_agent"}, video="clip.mp4"),
        gym(agent_ref={"name": "math_with_judge_simple_agent"}),
    ]
    choice, maths = opened(write_rows("data/rows.jsonl" if write_rows is write_jsonl else "data/rows.parquet", rows))
    assert contents(choice) == [("user", VideoFile, "What?\nA. milk\nB. water")]
    assert contents(maths) == [("user", "What?")]
    assert (choice.template_kwargs, maths.template_kwargs) == ({"enable_thinking": False}, {})
    assert [reward(choice, f"\\boxed{{{letter}}}") for letter in ("B) water", "A")] == [1, 0]
    assert [reward(maths, f"\\boxed{{{value}}}") for value in ("8/2", "5")] == [1, 0]


def test_gyms_instructions_earlier_replies_and_metadata():
    reply = {
        "type": "message",
        "id": "1",
        **turn("assistant", [{"type": "output_text", "text": "Hi.", "annotations": []}]),
    }
    request = {
        "instructions": "Be brief.",
        "input": [turn("developer", "Count."), turn("user", "Hello."), reply, turn("user", "How many?")],
        "metadata": {"chat_template_kwargs": '{"enable_thinking": true}', "audio_paths": ["a b.wav"] * 2},
    }
    prompt = one(gym(request=request))
    assert contents(prompt) == [
        ("system", "Be brief."),
        ("system", "Count."),
        ("user", "Hello."),
        ("assistant", "Hi."),
        ("user", AudioFile, AudioFile, "How many?"),
    ]
    assert prompt.template_kwargs == {"enable_thinking": True}
    assert contents(one(gym(request={"input": "[1, 2] has how many?"}))) == [("user", "[1, 2] has how many?")]


def test_own_rows_have_template_arguments_too():
    row = {"question": "?", "answer": 1, "chat_template_kwargs": {"budget": 0.5}}
    assert one(row).template_kwargs == {"budget": 0.5}


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (gym({"type": "input_video"}), "video parts has no source"),
        (gym({"type": "input_video", "video_url": {"url": " "}}), "video parts has no source"),
        (gym({"type": "input_video", "video_url": 7}), "each video must be a path"),
        (gym({"type": "input_video", "video_url": "gone.mp4"}), "gone.mp4 does not exist"),
        (gym({"type": "input_video", "video_url": "../clip.mp4"}), "data.media_roots"),
        (gym({"type": "input_image", "image_url": "data:image/png,abc"}), "without `;base64,`"),
        (gym({"type": "input_file", "file_id": "1"}), "`type` is input_file"),
        (gym({"type": "video", "video": ["0.png"], "use_audio_in_video": True}), "frames have no sound"),
        (gym({"type": "video", "video": ["0.png"], "fps": "fast"}), "must be a number"),
        (gym(use_audio_in_video="perhaps"), "must be true or false"),
        (gym(request={"tools": [{"name": "search"}]}), "offers tools"),
        (gym(request={"input": []}), "input` is empty"),
        (gym(request={"metadata": {"chat_template_kwargs": "thinking"}}), "is not JSON"),
        (gym(**CHOICE | {"expected_answer": "C"}), r"'C' must be one of two or more `options` \(A, B\)"),
        (gym(options=7), "`options` cannot be read"),
        (gym(expected_answer=None), "`answer` is empty or missing"),
    ],
)
def test_a_bad_row_is_named(row, complaint):
    with pytest.raises(OmniError, match=rf"rows\.jsonl line 1: .*{complaint}"):
        one(row)


@pytest.mark.parametrize(
    "columns",
    [
        {"agent_ref": {"name": "asr_agent"}},
        {"expected_answer": "Hello there"},
        {**CHOICE, "grading_mode": "lenient_boxed"},
    ],
)
def test_a_grader_that_is_not_built_in_is_never_guessed(columns):
    with pytest.raises(OmniError, match=r"Set data\.rewards"):
        one(gym(**columns))
    prompt = one(gym(**columns), rewards=[RewardSettings("final_answer")])
    assert reward(prompt, prompt.answer) == 1


def test_a_file_url_stays_within_the_allowed_roots():
    outside = write("private.mp4", b"").absolute().as_uri()
    with pytest.raises(OmniError, match=r"data\.media_roots"):
        one(gym({"type": "input_video", "video_url": outside}))


def test_broken_base64_is_a_bad_row():
    with pytest.raises(OmniError, match=r"line 1: .*not valid base64"):
        one(gym({"type": "input_image", "image_url": "data:image/png;base64,@@"}))
