"""MMPR-Tiny, as in `OpenGVLab/MMPR-Tiny`: a Parquet file, with its images in `images.zip` or unpacked beside it."""

import zipfile
import zlib
from functools import partial

from omni.datamodules.files import MediaFolder
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, TableLayout, image_of, text_of
from omni.datamodules.media import ImageFile
from omni.datamodules.tables import Row, Table
from omni.modules.errors import OmniError, require
from omni.modules.types import Image

_BOX_REQUEST = "Give the final answer in \\boxed{}."
_MAX_IMAGE_BYTES = 256 << 20


class Mmpr(TableLayout):
    """Images are read from the archive in place.

    Nothing is written, so there is no half-unpacked folder after an interruption, no race between ranks, no member
    that escapes its folder, and no 70,000 small files on a cluster's file system.
    """

    columns = frozenset({"images", "reward_model"})
    rewards = (RewardSettings("geo3k"),)
    check_at_start = True
    skips_bad_rows = True

    def __init__(self, table: Table, folder: MediaFolder) -> None:
        super().__init__(table)
        self.folder = folder
        self._archive: zipfile.ZipFile | None = None
        if (archive := folder.base / "images.zip").exists():
            try:
                self._archive = zipfile.ZipFile(archive)
            except zipfile.BadZipFile as error:
                raise OmniError(f"{archive} is damaged or incomplete ({error}). Download it again.") from error

    def read(self, row: Row) -> Example:
        asked = [turn.get("content") for turn in row.get("prompt") or () if turn.get("role") == "user"]
        question = text_of((row.get("extra_info") or {}).get("question") or next(iter(asked), None), "question")
        if "\\boxed" not in question:
            question = f"{question}\n{_BOX_REQUEST}"
        answer = text_of((row.get("reward_model") or {}).get("ground_truth"), "reward_model.ground_truth")
        return Example([("user", question)], [image_of(item, self._open) for item in row.get("images") or ()], answer)

    def _open(self, path: str) -> Image:
        name = path.removeprefix("MMPR-Tiny/")  # the rows name the repository's folder, which the archive lacks
        if self._archive is None:
            return ImageFile(path, self.folder.resolve(name).read_bytes)
        member = self._archive.NameToInfo.get(name) or self._archive.NameToInfo.get(path)
        if member is None:
            raise OmniError(f"{name} is not in {self._archive.filename}. Download the data set again.")
        require(member.file_size <= _MAX_IMAGE_BYTES, f"{name} unpacks to over {_MAX_IMAGE_BYTES >> 20} MiB.")
        return ImageFile(path, partial(_read_member, self._archive, member))


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    try:
        return archive.read(member)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise OSError(f"{archive.filename} is damaged: {error}") from error
