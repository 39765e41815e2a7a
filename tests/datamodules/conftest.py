import hashlib
import json
import re
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
import pytest

from tests.datamodules.samples import serving


class Downloads(list):
    """Also has the paths of all requests, and the commit at which every repository stands."""

    def __init__(self):
        super().__init__()
        self.requests = []
        self.commit = "1" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folders `hub/OWNER/NAME` to the real hub client. Its value lists the files that were downloaded."""
    downloaded = Downloads()

    def respond(request):
        downloaded.requests.append(request.path)
        commit = downloaded.commit
        found = re.match(r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/?]+)/?(\w*)/?\w*/?([^?]*)", request.path)
        folder = tmp_path / "hub" / found[1] if found else None
        if folder is None or not folder.is_dir():
            return request.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        hashes = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if found[2] == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
            return request.reply(json.dumps(tree).encode())
        if found[2] != "resolve":
            return request.reply(json.dumps({"id": found[1], "sha": commit}).encode())
        if (name := unquote(found[3])) not in files:
            return request.reply(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        downloaded.extend([name] * (request.command == "GET"))
        return request.reply(files[name], headers={"ETag": f'"{hashes[name]}"', "X-Repo-Commit": commit})

    with serving(respond) as address:
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(address)
        yield downloaded
