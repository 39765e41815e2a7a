"""The runs that the browser tests look at, written as records, and the pages about them."""

import json
import random

from omni.app.run.folder import RunFolder
from tests.app.episodes import run_with_episodes
from tests.app.stored_runs import omni, store_group, stored_run

SPIKE = 1237  # the step at which a long run's gradient norm is 9.5
SMALL_SPIKE = 611  # and 3
DIP = 1501  # and 0.05
SETTINGS = {
    "model": {
        "name_or_path": "/a/long/path/to/the/folder/of/a/model/that/has/no/spaces/in/its/name/at/all",
        "loss": {"sequence_error_threshold": 1.25},
    },
    "log": {"train_groups": 4, "val_groups": 32},
}


def validate(folder, **curves):
    """Add held-out figures. Each curve has a value by step, under its name after `val/`, with `__` for a slash."""
    with (folder / "metrics.jsonl").open("a") as file:
        for name, curve in curves.items():
            for step, value in curve.items():
                record = {"format_version": 1, "step": step, f"val/{name.replace('__', '/')}": value}
                file.write(json.dumps(record) + "\n")
    return folder


def learner(folder, steps, validated_at, groups=4, config=SETTINGS):
    """A run whose training reward is step / 50, and whose held-out accuracy is 0.1 + step / 100.

    A step's last group is flat. The others have "the" in both prompt and responses, and "wait" in the prompt, but
    only the first group of step 3 has "wait" in a response.
    """
    every_step = range(1, steps + 1)
    stored_run(
        folder,
        config,
        train__reward=[step / 50 for step in every_step],
        train__grad_norm=[1 / step for step in every_step],
        train__learning_rate=[1e-6] * steps,
        train__truncated_response_fraction=[0.0] * steps,
        time__step=[2.0] * steps,
    )
    for step in every_step:
        for index in range(groups - 1):
            hesitation = "\n" * 200 + "Wait,\nno (a+b)." if (step, index) == (3, 0) else ""
            texts = [f"The answer of step {step}", f"the wrong one{hesitation}"]
            store_group(folder, step, texts, id=f"row {index}", prompt="Wait for the sum.")
        store_group(folder, step, ["alone"], id="flat row")
    for step in validated_at:
        rollout = {"text": f"unseen at {step}", "tokens": 3, "reward": 1.0, "correct": True}
        group = {"id": "row 9", "source": "rows", "prompt": "Is it?", "prompt_tokens": 5, "answer": "yes"}
        RunFolder(folder).write_rollouts("val", step, [group | {"rollouts": [rollout]}])
    return validate(folder, accuracy={step: 0.1 + step / 100 for step in validated_at})


def long_run(folder, steps):
    """A noisy run with two spikes and a dip of one step each, which validates 21 times."""
    noise = random.Random(0)
    norms = [1 + 0.1 * noise.random() for _ in range(steps)]
    norms[SPIKE - 1] = 9.5
    norms[SMALL_SPIKE - 1] = 3
    norms[DIP - 1] = 0.05
    accuracies = [0.2 + 0.5 * step / steps + 0.2 * noise.random() for step in range(steps)]
    stored_run(folder, train__accuracy=accuracies, train__grad_norm=norms)
    return validate(folder, accuracy={step: 0.25 + step / steps / 2 for step in range(0, steps + 1, steps // 20)})


def stuck(folder):
    """A run whose held-out accuracy never moves."""
    stored_run(folder, train__reward=[step / 50 for step in range(30)])
    return validate(folder, accuracy=dict.fromkeys((0, 10, 20, 30), 0.25))


RUNS = {
    "45": lambda folder: learner(folder, 45, (0, 10, 20, 30, 40, 45)),
    "15": lambda folder: learner(folder, 15, (0, 10, 15), config=SETTINGS | {"seed_everything": 12345678}),
    "29": lambda folder: learner(folder, 29, (0, 10, 20), groups=12),
    "7": lambda folder: learner(folder, 7, (0, 7)),
    "2000": lambda folder: long_run(folder, 2000),
    "10000": lambda folder: long_run(folder, 10_000),
    "stuck": stuck,
    "episodes": run_with_episodes,
}


def write_page(folder, *names):
    """Write the page about the runs of these names, and first those runs that the folder lacks."""
    for name in names:
        if not (folder / name).exists():
            RUNS[name](folder / name)
    page = folder / f"{'-'.join(names)}.html"
    assert omni("report", *(folder / name for name in names), "--out", page) == 0
    return page
