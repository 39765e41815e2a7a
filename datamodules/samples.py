"""Small files to try media with: `python -m omni.datamodules.samples FOLDER`."""

import argparse
import json
import random
from pathlib import Path

from omni.datamodules.generated.clips import Beeps, beeps, blinks, mp4, wav
from omni.datamodules.media.containers import require_decoder
from omni.datamodules.tables.values import Row
from omni.modules.common.files import write_whole
from omni.modules.errors import OmniError, require


def write_samples(folder: Path, rounds: int = 16) -> Path:
    """Write `mixed.jsonl`, with rows of text, two images, a video, a sound and a video with sound, and their media."""
    require_decoder("Writing the samples")
    try:
        require(not (folder.exists() and any(folder.iterdir())), f"{folder} is not empty. Choose a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        rows = [row for number in range(rounds) for row in _write_round(folder, number)]
        write_whole(folder / "mixed.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    except OSError as error:
        raise OmniError(f"Cannot write to {folder} ({error.strerror}). Choose another folder.") from error
    return folder / "mixed.jsonl"


def _write_round(folder: Path, number: int) -> list[Row]:
    rng = random.Random(number)
    frames, colors = blinks(rng)
    samples, band = beeps(rng)
    addend = rng.randint(0, 4)
    first, last, silent, sound, loud = (
        f"{number:02d}-{name}" for name in ("first.png", "last.png", "silent.mp4", "beeps.wav", "with-sound.mp4")
    )
    frames[0].save(folder / first)
    frames[-1].save(folder / last)
    for name, data in ((silent, mp4(frames)), (sound, wav(samples)), (loud, mp4(frames, samples))):
        write_whole(folder / name, data)
    color = colors.split()[-1]
    return [
        {"question": f"What is {addend} + 1?", "answer": str(addend + 1)},
        {"question": "Color of the second ball?", "images": [first, last], "answer": color},
        {"question": "Color at the end?", "videos": [silent], "answer": color},
        {"question": Beeps.question, "audios": [sound], "answer": band},
        {"question": Beeps.question, "videos": [loud], "use_audio_in_video": True, "answer": band},
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m omni.datamodules.samples", description=write_samples.__doc__)
    parser.add_argument("folder", type=Path, help="A new or empty folder.")
    try:
        print(write_samples(parser.parse_args().folder))
    except OmniError as error:
        parser.exit(1, f"error: {error}\n")
