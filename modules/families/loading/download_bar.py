"""The progress bar of downloads from the hub."""

from typing import Any

from huggingface_hub.utils import tqdm


class DownloadBar(tqdm):
    """Appears only after a moment, so that looking up files which are in the cache shows nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"delay": 2} | kwargs)
