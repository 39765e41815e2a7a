"""Drawn scenes in the manner of CLEVR, for trying things without a download."""

import io
import random
from collections.abc import Sequence

import PIL.Image
from PIL import ImageDraw

from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, Layout
from omni.datamodules.media.images import ImageFile

COLORS = {"red": (205, 45, 40), "green": (40, 150, 60), "blue": (40, 75, 210), "yellow": (240, 215, 45)}

_Shape = tuple[str, str, int, int, int]  # kind, colour, centre x and y, radius


class Scenes(Layout):
    """The base of the `builtin:` data sets. Row i is always the same scene, and each split has scenes of its own."""

    name: str

    def __init__(self, split: str) -> None:
        self.split = split

    def __len__(self) -> int:
        return 2048

    def where(self, index: int) -> str:
        return f"{self.name} {self.split} row {index + 1}"

    def _random(self, index: int) -> random.Random:
        return random.Random(self.where(index))

    def _picture(self, index: int, size: tuple[int, int], shapes: Sequence[_Shape]) -> ImageFile:
        return ImageFile(self.where(index), lambda: _draw(size, shapes))


class Counting(Scenes):
    """One to six shapes, to be counted."""

    name = "builtin:counting"
    prompt_template = "{question} Answer with a number."
    rewards = (RewardSettings("first_match"),)

    def example(self, index: int) -> Example:
        rng = self._random(index)
        shapes = []
        for cell in rng.sample(range(12), rng.randint(1, 6)):  # a grid of 4 x 3 keeps the shapes apart
            x = 60 + 120 * (cell % 4) + rng.randint(-14, 14)
            y = 54 + 106 * (cell // 4) + rng.randint(-10, 10)
            shapes.append((rng.choice(["circle", "square"]), rng.choice(list(COLORS)), x, y, rng.randint(24, 36)))
        question = "How many shapes are in the image?"
        return Example([("user", question)], [self._picture(index, (480, 320), shapes)], str(len(shapes)))


class Colors(Scenes):
    """One large shape, whose colour even a random vision tower preserves."""

    name = "builtin:colors"
    # The task is for a random model, which does not know to end its thinking.
    rewards = (RewardSettings("first_match", options={"pattern": "|".join(COLORS), "with_thinking": True}),)

    def example(self, index: int) -> Example:
        rng = self._random(index)
        color = rng.choice(list(COLORS))
        shape = (rng.choice(["circle", "square"]), color, rng.randint(58, 70), rng.randint(58, 70), rng.randint(50, 58))
        return Example([("user", "Color?")], [self._picture(index, (128, 128), [shape])], color)


def _draw(size: tuple[int, int], shapes: Sequence[_Shape]) -> bytes:
    image = PIL.Image.new("RGB", size, (145, 145, 145))
    canvas = ImageDraw.Draw(image)
    for kind, color, x, y, radius in shapes:
        paint = canvas.ellipse if kind == "circle" else canvas.rectangle
        paint((x - radius, y - radius, x + radius, y + radius), fill=COLORS[color])
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return encoded.getvalue()
