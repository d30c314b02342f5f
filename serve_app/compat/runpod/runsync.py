"""/runsync: a RunPod job, answered as RunPod answers for a worker that streams."""

from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass

from serve_app.api.access import catalog
from serve_app.api.backend import Backend
from serve_app.api.http.body import Json
from serve_app.api.job import Job
from serve_app.api.parsing.fields import Fields
from serve_app.api.route import Route, Stream
from serve_app.compat.runpod.job_input import MODELS, parse_job
from serve_app.errors import DroverError


@dataclass(frozen=True)
class RunSync:
    routes: Mapping[str, Route]
    backend: Backend

    async def handle(self, job: Job, body: Json) -> Json:
        Fields(body).screen(frozenset(), {"webhook": "the result is this request's reply"})
        call = parse_job(body.get("input"))
        if call.route == MODELS:
            reply: Json | Stream = self._models(job)
        else:
            reply = await self.routes[call.route].handle(job, call.body)
        output: list[Json | str]
        if isinstance(reply, Stream):
            async with aclosing(reply.chunks) as chunks:
                output = [event async for event in whole_events(chunks)]
        else:
            output = [reply]
        waited_s = job.record.queued_s
        return {
            "id": job.record.request_id,
            "status": "COMPLETED",
            "delayTime": round(1000 * waited_s),
            "executionTime": round(1000 * max(0, job.elapsed() - waited_s)),
            "output": output,
        }

    def _models(self, job: Job) -> Json:
        models = sorted(self.backend.models(), key=lambda model: model.name)
        data = [catalog.describe(model) for model in models if catalog.allowed(model, job.key)]
        return {"object": "list", "data": data}


def failure(error: DroverError) -> Json:
    return {"status": "FAILED", "error": error.message, "code": error.code}


async def whole_events(chunks: AsyncIterable[bytes]) -> AsyncIterator[str]:
    """A stream's events as text, which RunPod's OpenAI endpoint passes on as it is."""
    rest = b""
    async for chunk in chunks:
        *events, rest = (rest + chunk).split(b"\n\n")
        for event in events:
            if not event.startswith(b":"):
                yield event.decode() + "\n\n"
