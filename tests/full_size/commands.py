"""The command that rehearses a recipe. It keeps the recipe's hardware, sharding, precision, lengths and algorithm."""

from pathlib import Path

from omni.app.options.parser import parse_options
from tests.helpers import picture, write_jsonl
from tests.recordings import movie, tone

# The second step is the first with Adam's state. No validation and no checkpoint, which need values.
SHORT_RUN = {
    "trainer.max_steps": 2,
    "trainer.default_root_dir": "run",
    "trainer.enable_checkpointing": "false",
    "trainer.logger": "false",
    "data.val": "null",
    "data.rewards": "null",
    "data.val_fraction": 0,
    "log.preview_mib": 0,
}
_BUILT_IN = {"video": "builtin:blinks", "long video": "builtin:long-blinks", "sound": "builtin:beeps"}


def command(options, model, media):
    """Arguments of `omni fit` for steps of one long sample and few short ones, with an image, video, sound or None."""
    arguments = [*options.split(), "--model.name_or_path", model]
    recipe = parse_options(arguments)
    ranks = recipe.trainer.devices * recipe.trainer.num_nodes
    context = recipe.model.policy.context_length
    if recipe.method == "sft":
        rows = [{"question": "Go on.", "answer": "a" * length} for length in (context - 48, context // 16)]
        step = {"data.train": write_jsonl("rows.jsonl", rows), "data.prompts_per_step": 2, "data.shuffle": "false"}
    else:
        step = {
            "data.train": _prompts(media, context),
            "data.rewards": "[{name: format}]",
            "data.prompts_per_step": 1,
            # Of two ranks, that with the long rollout gets short ones too. A cluster's ranks get at most one each.
            "model.rollout.group_size": {1: 4, 2: 32}.get(ranks, 2),
        }
        if not recipe.data.has_tools:  # with them, the results fill the context
            step["model.rollout.max_new_tokens"] = context  # which stands for a prompt long enough to fill it
    for key, value in (*SHORT_RUN.items(), *step.items()):
        arguments += [f"--{key}", str(value)]
    return arguments


def _prompts(media, context):
    if media in _BUILT_IN:
        return _BUILT_IN[media]
    row = {"question": "What is shown?", "answer": "1"}
    if media == "video with sound":  # 30 seconds in high definition
        Path("clip.mp4").write_bytes(movie(30, fps=1, size=(1280, 720), sound=tone(30)))
        row |= {"videos": ["clip.mp4"], "use_audio_in_video": True}
    if media == "image":
        side = 1820 if context >= 8192 else 1400  # about as large as Nemotron takes them, or most of a small context
        picture(size=(side, side)).load().save("large.bmp")
        row["images"] = ["large.bmp"]
    return write_jsonl("rows.jsonl", [row])
