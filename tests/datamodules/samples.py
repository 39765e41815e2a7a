"""Small data sets in the published layouts, and ways to look at them."""

import gzip
import json
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow
import pyarrow.parquet

from omni.datamodules import DatasetSettings, PromptDataModule
from omni.datamodules.sources import open_source
from omni.modules.errors import require
from tests.helpers import picture, write_jsonl

HELPSTEER3_CARD = """---
configs:
- config_name: preference
  default: true
  data_files:
  - {split: train, path: preference/train.jsonl.gz}
  - {split: validation, path: preference/validation.jsonl.gz}
- config_name: edit
  data_files:
  - {split: train, path: edit/train.jsonl.gz}
---
"""


def opened(path, default_split="train", **settings):
    source = open_source("test", DatasetSettings(str(path), **settings), default_split)
    return prompts_of(source)


def prompts_of(source):
    """All its prompts. A row that cannot be read raises, under its name."""
    prompts = [source.draw(index) for index in range(len(source))]
    for prompt in prompts:
        require(prompt.fault is None, f"{prompt.id}: {prompt.fault}")
    return prompts


def ready(*args, **options):
    data = PromptDataModule(*args, **options)
    data.setup("fit")
    return data


def validation(data):
    return [prompt for step in data.val_dataloader() for prompt in step.source.take(step.size)]


def questions(prompts):
    return [prompt.messages[0].parts[0] for prompt in prompts]


def contents(prompt):
    """Each turn's role and parts, with the class of a media part in its place."""
    return [(m.role, *(part if isinstance(part, str) else type(part) for part in m.parts)) for m in prompt.messages]


def reward(prompt, response):
    (score,) = prompt.environment.score(prompt, [response])
    assert score.error is None
    return score.reward


def turn(role, content):
    return {"role": role, "content": content}


def rows(name, count):
    return write_jsonl(f"{name}.jsonl", [{"question": f"{name} {n}", "answer": n} for n in range(count)])


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(path)


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), write(path, b""))
    return Path(path)


def write_clevr(folder, count):
    image = {"bytes": picture()._data, "path": "a.png"}
    problems = ["How many?", *(f"How many in scene {number}?" for number in range(1, count))]
    rows = [{"image": image, "problem": problem, "solution": "<answer> 3 </answer>"} for problem in problems]
    return write_parquet(f"{folder}/data/train-00000-of-00001.parquet", rows).parents[1]


def write_geometry3k(folder, **counts):
    for split, count in counts.items():
        row = {"images": [{"bytes": picture()._data}], "problem": f"<image>Find x of {split}.", "answer": "2 \\sqrt 3"}
        write_parquet(f"{folder}/data/{split}-00000-of-00001.parquet", [row] * count)
    return Path(folder)


def write_mmpr(folder, paths, members):
    rows = [
        {
            "prompt": [turn("system", "Think."), turn("user", f"<image>\nFind x{'.' * number}")],
            "images": [{"bytes": None, "path": f"MMPR-Tiny/{path}"}],
            "reward_model": {"ground_truth": "4", "style": "rule"},
        }
        for number, path in enumerate(paths, 1)
    ]
    write_parquet(f"{folder}/mmpr_tiny.parquet", rows)
    with zipfile.ZipFile(f"{folder}/images.zip", "w") as archive:
        for member in members:
            archive.writestr(member, picture()._data)
    return Path(folder)


def preference(context, overall):
    return {
        "context": context,
        "response1": "  first one\n",
        "response2": "second reply",
        "overall_preference": overall,
    }


def write_helpsteer3(folder, rows):
    write(f"{folder}/README.md", HELPSTEER3_CARD)
    for name in ("preference/train", "preference/validation", "edit/train"):
        write(f"{folder}/{name}.jsonl.gz", gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    return Path(folder)


@contextmanager
def serving(respond):
    """The address of a server on loopback, which passes each request to `respond`."""

    class Handler(BaseHTTPRequestHandler):
        do_GET = do_HEAD = do_POST = respond

        def reply(self, body, status=200, headers=None):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
