"""Jobs from RunPod's SDK, run on a Drover endpoint. Their outputs are those of /runsync."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import aiohttp

from serve_app.compat.runpod.job_input import parse_job
from serve_app.compat.runpod.runsync import whole_events
from serve_app.errors import DroverError

Output = dict[str, Any] | str


class Worker:
    def __init__(self, url: str, key: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"authorization": f"Bearer {key}"} if key else {}

    async def stream(self, job: dict[str, Any]) -> AsyncGenerator[Output, None]:
        """The SDK fails the job on an output that has `error`."""
        try:
            async with aclosing(self._outputs(job)) as outputs:
                async for output in outputs:
                    yield output
        except DroverError as error:
            yield {"error": error.message}
        except aiohttp.ClientError as error:
            yield {"error": f"The connection to Drover failed ({type(error).__name__})."}

    async def whole(self, job: dict[str, Any]) -> list[Output] | Output:
        """For the SDK's one test job, which never iterates a generator."""
        outputs = [output async for output in self.stream(job)]
        failed = outputs and isinstance(outputs[-1], dict) and outputs[-1].get("error")
        return outputs[-1] if failed else outputs

    async def _outputs(self, job: dict[str, Any]) -> AsyncGenerator[Output, None]:
        call = parse_job(job.get("input"))
        body = call.body if call.method == "POST" else None
        # The ingress and RunPod both have time limits of their own.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30)
        async with (
            aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session,
            session.request(call.method, self._url + call.route, json=body) as response,
        ):
            if response.status != 200:
                text = await response.text(errors="replace")
                raise DroverError(_error_message(text) or f"Drover answered {response.status}.")
            if response.content_type != "text/event-stream":
                yield await response.json()
                return
            async for event in whole_events(response.content.iter_any()):
                if message := _error_message(event.partition("data: ")[2]):
                    raise DroverError(message)
                yield event


def _error_message(text: str) -> str:
    """The message of a reply or an event that is an error."""
    try:
        return str(json.loads(text)["error"]["message"]) if '"error"' in text else ""
    except (ValueError, LookupError, TypeError):
        return ""
