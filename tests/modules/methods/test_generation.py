"""`module.generate`, against transformers' own and in every phase of a module's life."""

import random
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import PIL.Image
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from transformers import AutoModelForCausalLM, AutoTokenizer

from omni.datamodules import PromptDataModule
from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.images import ImageFile
from omni.datamodules.tools.toolbox import open_toolbox
from omni.modules import (
    GRPO,
    SFT,
    FSDP2Strategy,
    LoRASettings,
    OmniError,
    OptimizerSettings,
    PolicySettings,
    RolloutSettings,
    ZeROStrategy,
)
from omni.modules.encoding.messages import Picture
from omni.modules.methods import generation, playing
from omni.modules.types.prompts import Message
from tests import processes
from tests.app.episodes import TOOLS, call, saying
from tests.helpers import encoded_image, picture, quiet_trainer, write_jsonl
from tests.recordings import sound, video

GREEDY = {"temperature": 0, "max_new_tokens": 8}
FAST = OptimizerSettings(learning_rate=0.02)
ROLLOUT = RolloutSettings(group_size=4, max_new_tokens=6)


def turn(*content):
    return [{"role": "user", "content": content[0] if len(content) == 1 else list(content)}]


def sums(**options):
    rows = write_jsonl("sums.jsonl", [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(4)])
    return PromptDataModule(rows, prompts_per_step=2, val_fraction=0, **options)


def reply_of_transformers(model, path, turns):
    tokenizer = AutoTokenizer.from_pretrained(path)
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def untrained(checkpoint):
    return GRPO(checkpoint("omni"), rollout=ROLLOUT, policy=PolicySettings(context_length=1024))


def test_it_replies_as_transformers_does_before_and_after_a_fit(checkpoint):
    path = checkpoint("mistral")
    module = SFT(path, optimizer=FAST)
    before = module.generate("2 + 1?", **GREEDY)
    assert before == reply_of_transformers(AutoModelForCausalLM.from_pretrained(path), path, turn("2 + 1?"))
    quiet_trainer(max_steps=3).fit(module, datamodule=sums())
    assert module not in generation._before_fit
    assert before != module.generate("2 + 1?", **GREEDY)
    assert module.generate("2 + 1?", **GREEDY) == reply_of_transformers(module.policy.model, path, turn("2 + 1?"))


def test_a_text_is_asked_as_a_row_is_and_a_conversation_as_it_stands(checkpoint):
    module = SFT(checkpoint("mistral"), lora=LoRASettings(rank=2))
    data = sums(system_prompt="Be brief.", prompt_template="{question} In {digits}.", shuffle=False)
    quiet_trainer(max_steps=1).fit(module, datamodule=data)
    whole = [{"role": "system", "content": "Be brief."}, *turn("0 + 1? In {digits}.")]
    text, row, spelt_out, bare = module.generate(["0 + 1?", next(data.prompts()), whole, turn("0 + 1?")], **GREEDY)
    assert text == row == spelt_out != bare


def test_one_prompt_gives_a_text_and_a_list_a_list(untrained):
    assert isinstance(untrained.generate(turn("Why?")), str)
    assert untrained.generate(["Why?"], **GREEDY) == [untrained.generate("Why?", **GREEDY)]
    assert untrained.generate([]) == []


def test_calls_differ_unless_they_have_a_seed(untrained):
    first, second, seeded, again = (untrained.generate(["Why?"] * 8, seed=seed) for seed in (None, None, 1, 1))
    assert first != second
    assert seeded == again
    assert len(set(seeded)) > 1


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
def test_the_narrowest_filter_is_greedy(untrained, narrow):
    assert untrained.generate("Why?", max_new_tokens=8, **narrow) == untrained.generate("Why?", **GREEDY)


def test_a_stop_string_ends_the_reply_and_stays(untrained):
    whole = untrained.generate(["Why?"] * 16, seed=0)
    cut = untrained.generate(["Why?"] * 16, seed=0, stop="green")
    assert whole != cut == ["".join(text.partition("green")[:2]) for text in whole]


def test_every_form_of_an_image_reaches_the_model(untrained, monkeypatch):
    seen = []
    monkeypatch.setattr(generation, "sample_replies", lambda policy, prompts, settings: seen.extend(prompts) or [])
    image = picture().load()
    image.save("a.png")
    forms = [image, {"type": "image", "image": image}, {"type": "image", "path": "a.png"}, picture()]
    forms += [{"type": "image_url", "image_url": {"url": "a.png"}}, picture(1).load()]
    forms += [{"type": "video", "video": video(2)}, {"type": "audio", "audio": sound(1)}]
    untrained.generate([turn(form, {"type": "text", "text": "What?"}) for form in forms])
    *same, other, clip, tone = (prompt.media[0] for prompt in seen)
    assert all(torch.equal(media.features, same[0].features) for media in same)
    assert not torch.equal(other.features, same[0].features)
    assert (clip.kind, tone.kind) == ("video", "audio")


def test_a_pil_image_has_the_pixels_that_training_sees():
    image = picture().load().convert("RGBA")
    image.putalpha(90)
    image.getexif()[0x0112] = 6  # turned by a quarter
    stored = encoded_image(image, exif=image.getexif())
    assert Picture(image).size() == (64, 96)
    assert Picture(image).load().tobytes() == ImageFile("a", lambda: stored).load().tobytes()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ({"role": "user", "content": "a"}, {}, "list of turns"),
        (["a", PIL.Image.new("RGB", (4, 4))], {}, "prompt 1.*list of turns"),
        ([{"role": "user"}], {}, "A turn is"),
        ([*turn("a"), {"role": "assistant", "content": "b"}], {}, "End it with a user's"),
        (turn({"type": "image"}, "a"), {}, "holds no image"),
        (turn({"type": "image", "path": "gone.png"}, "a"), {}, "cannot read the image 'gone.png'"),
        (turn({"type": "audio", "path": "a.wav"}, "a"), {}, f"{AudioFile.__module__}.AudioFile"),
        ("a", {"top_p": 0}, "top_p is 0"),
        ("a", {"temperature": 0, "top_k": 5}, "top_k would have no effect"),
        ("a", {"temperature": -1}, "temperature is -1"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ("a", {"stop": ["a", ""]}, "at least one character"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(prompt, options, message):
    with pytest.raises(OmniError, match=message):
        GRPO("no model at all").generate(prompt, **options)


def test_a_prompt_that_fills_the_context_is_refused(untrained):
    with pytest.raises(OmniError, match=r"prompt 1: it fills the context of 1024"):
        untrained.generate(["a", "1 2 3 " * 900])


def weights_after(path, asks, **trainer):
    """Also what the generators give next."""
    replies = []

    def ask(trainer, module, *_):
        replies.append(module.generate(turn(picture(), "Which?")))

    module = GRPO(path, rollout=ROLLOUT, optimizer=FAST, policy=PolicySettings(activation_checkpointing=True))
    hooks = {"on_train_batch_end": ask, "on_validation_batch_end": ask, "on_before_optimizer_step": ask}
    torch.manual_seed(0)
    random.seed(0)
    if asks:
        module.generate("Why?")
    callbacks = [LambdaCallback(**hooks)] if asks else []
    data = PromptDataModule(prompts_per_step=2, max_val_prompts=2)
    quiet_trainer(max_steps=2, val_check_interval=1, callbacks=callbacks, **trainer).fit(module, datamodule=data)
    assert bool(replies) == asks
    return module, [*module.state_dict().values(), torch.rand(1), torch.tensor(random.random())]


def test_a_callback_that_generates_leaves_training_as_it_was(checkpoint):
    (_, asked), (_, plain) = (weights_after(checkpoint("omni"), asks) for asks in (True, False))
    assert all(map(torch.equal, asked, plain))


def test_it_plays_episodes_with_the_tools_of_its_data(checkpoint, monkeypatch):
    Path("tools.py").write_text(TOOLS)
    data = sums(tools="tools.py:shout", environment="tools.py:Guess")
    module = SFT(checkpoint("llama"))
    quiet_trainer(max_steps=1).fit(module, data)
    row = next(data.prompts())
    turns = ["7", "1", call("shout", text="a"), "Text.", call("shout", text="b"), "Talk.", call("shout", text="crash")]
    prompts = []
    monkeypatch.setattr(playing, "TorchEngine", saying(turns, prompts))
    plain = replace(row, toolbox=None, template_kwargs={})
    replies = module.generate([row, plain, "Why?", turn("Why?")], temperature=0, max_new_tokens=200, stop="e")
    assert [replies[0], *replies[2:]] == ["1", "Text.", "Talk."]
    assert ["<answer> tags" in text for text in prompts] == [True] * 2 + [False] * 4  # only a row has an environment
    with pytest.raises(OmniError, match="Cannot ask the prompt: the tool `shout` raised AssertionError"):
        module.generate("Why?")
    assert module.generate(row, tools=False, **GREEDY) == module.generate(plain, **GREEDY)
    assert Path("calls.txt").read_text().split() == ["a", "b", "crash"]


def after_forked_ranks(path):
    module = SFT(path)
    quiet_trainer(max_steps=1, devices=2, strategy="ddp_fork").fit(module, datamodule=sums())
    with pytest.raises(OmniError, match="trained in other processes"):
        module.generate("Why?")


@pytest.mark.slow
def test_the_initial_model_does_not_pass_for_one_that_other_processes_have_trained(checkpoint):
    assert processes.finish(processes.start(after_forked_ranks, checkpoint("llama"))) == 0


def on_two_ranks(path, strategy):
    expected = GRPO(path).generate(turn(picture(), "Which?"), **GREEDY)
    replies = []

    def ask(trainer, module):
        own = [turn(picture(), "Which?"), *["Why?"] * trainer.global_rank]  # the ranks' work differs
        replies.append(module.generate(own, **GREEDY)[0])

    module = GRPO(path, rollout=ROLLOUT, optimizer=FAST)
    module.generate("Why?")
    strategy = FSDP2Strategy() if strategy == "fsdp" else ZeROStrategy(3)
    trainer = quiet_trainer(max_steps=1, devices=2, strategy=strategy, callbacks=[LambdaCallback(on_train_start=ask)])
    trainer.fit(module, datamodule=PromptDataModule(prompts_per_step=2, val_fraction=0))
    assert replies == [expected]
    assert len(set(module.ranks.gather(lambda: module.generate("Why?")))) == 1
    zoom = open_toolbox("zoom")
    question = playing.prompt_with_tools("row", [Message("user", (picture(), "Which?"))], zoom, zoom.schemas())
    prompts = []
    playing.TorchEngine = saying([call("zoom", bbox_2d=[0, 0, 500, 500]), "Red."], prompts)
    assert module.generate(question, max_new_tokens=200) == "<think></think>Red."
    assert len(prompts) == (2 if module.ranks.index == 0 else 0)  # the first rank alone runs the tools
    if trainer.is_global_zero:
        generation._WAIT_FOR_RANKS = timedelta(seconds=0.2)
        with pytest.raises(OmniError, match="every rank must call"):
            module.generate("Why?")
    trainer.strategy.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero"])
def test_a_sharded_model_replies_if_all_ranks_ask(checkpoint, strategy):
    assert processes.finish(processes.start(on_two_ranks, checkpoint("omni"), strategy, ranks=2)) == 0
