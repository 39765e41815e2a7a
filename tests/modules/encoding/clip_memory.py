"""The host memory that encoding a 720p clip adds at its peak: `python -m tests.modules.encoding.clip_memory`.

The processor has the released checkpoint's settings. The tower is tiny Omni's, since a real one runs on the GPU.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from omni.datamodules.media.video import VideoFile
from omni.modules.encoding.encoder import Encoder
from omni.modules.types.prompts import Message
from tests.helpers import load_policy
from tests.recordings import movie

RELEASED = {"video_target_num_patches": 1024, "video_maintain_aspect_ratio": True}
CASES = [(64, "runs"), (256, "runs"), (256, "whole"), (256, "trained")]


def status_mib(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def added_mib(file, frames, way):
    settings = {"video_frames": frames, "processor_kwargs": RELEASED, "train_vision": way == "trained"}
    policy = load_policy("builtin:tiny-omni", **settings)
    if way == "whole":
        policy.family.frames_per_run = None
    encoder = Encoder(policy, 65536, 16)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = status_mib("VmRSS")
    assert encoder.encode((Message("user", (VideoFile("clip", file), "What happens?")),))
    return status_mib("VmHWM") - before


def main():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "clip.mp4")
        file.write_bytes(movie(256, size=(1280, 720)))
        for frames, way in CASES:  # each in a new process, with no freed memory to reuse
            subprocess.run([sys.executable, "-m", __spec__.name, file, str(frames), way], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        file, frames, way = sys.argv[1:]
        print(f"{frames} frames, {way}: {added_mib(Path(file), int(frames), way)} MiB", flush=True)
    else:
        main()
