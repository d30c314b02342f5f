"""`drover batch`, in this process or its own, on files in a folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

from openai.types import Batch

from tests.support.commands import drover
from tests.support.waiting import until

DROVER = Path(sys.executable).parent / "drover"
SETTINGS = ("DROVER_URL", "DROVER_API_KEY", "DROVER_API_KEYS", "RAY_ADDRESS")


def prompts(count, start=0, **fields):
    return [{"custom_id": f"c{n}", "prompt": f"p{n}"} | fields for n in range(start, start + count)]


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def submit(sdk, bodies, endpoint="/v1/completions", **options):
    """Uploads a request for each body, or a line for each string, and starts their batch."""
    head = {"method": "POST", "url": endpoint}
    lines = [
        body if isinstance(body, str) else json.dumps({"custom_id": f"c{n}", **head, "body": body})
        for n, body in enumerate(bodies)
    ]
    file = sdk.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    options = {"completion_window": "24h"} | options
    return sdk.batches.create(input_file_id=file.id, endpoint=endpoint, **options)


def outcome(sdk, batch):
    """Waits for its end. Returns the batch, and the lines of its output and of its error file."""

    def ended():
        found = Batch.model_validate(sdk.batches.retrieve(batch.id).to_dict(), strict=True)
        return found.status in ("completed", "failed", "cancelled", "expired") and found

    done = until(ended, what=lambda: sdk.batches.retrieve(batch.id))
    ids = done.output_file_id, done.error_file_id
    texts = [sdk.files.content(each).content if each else b"" for each in ids]
    return done, *([json.loads(line) for line in text.splitlines()] for text in texts)


class Batches:
    def __init__(self, folder, url, model="m"):
        self.source, self.out = folder / "in.jsonl", folder / "out.jsonl"
        self.url, self.model = url, model

    def write(self, *entries):
        lines = (entry if isinstance(entry, str) else json.dumps(entry) for entry in entries)
        self.source.write_text("".join(f"{line}\n" for line in lines))

    def arguments(self, *options):
        model = ["--model", self.model] if self.model else []
        url = ["--url", self.url] if self.url else []
        return ["batch", str(self.source), "--out", str(self.out), *url, *model, *options]

    def run(self, *options, status=0):
        """Returns `out` and `err`, what it printed."""
        return drover(*self.arguments(*options), status=status)

    def spawn(self, *options, env=None, **settings):
        settings = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | settings
        command = [DROVER, *self.arguments(*options)]
        return subprocess.Popen(command, env=os.environ | (env or {}), **settings)

    def results(self):
        return read_results(self.out)

    def written(self):
        return self.out.read_bytes().count(b"\n") if self.out.exists() else 0

    def by_id(self):
        results = [result for result in self.results() if result["custom_id"] is not None]
        found = {result["custom_id"]: result for result in results}
        assert len(found) == len(results), "an id appears twice"
        return found

    def errors(self):
        """By input line."""
        return {r["error"]["line"]: r for r in self.results() if r["error"]}

    def assert_complete(self, count):
        """Each of `prompts(count)` has its own echo, once."""
        texts = {i: r["response"]["body"]["choices"][0]["text"] for i, r in self.by_id().items()}
        assert texts == {f"c{n}": f"p{n}" for n in range(count)}
        assert self.written() == count
