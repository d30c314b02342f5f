"""A client of the Responses WebSocket that checks every event that it reads."""

import json

from openai.types.responses import ResponsesServerEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponsesServerEvent)
ENDS = ("response.completed", "response.incomplete", "error")


class Talk:
    def __init__(self, socket):
        self.socket, self.events = socket, []

    def create(self, **body):
        self.socket.send(json.dumps({"type": "response.create"} | body))

    def steer(self, target, given, **more):
        steer = {"type": "response.steer", "previous_response_id": target, "input": given}
        self.socket.send(json.dumps(steer | more))

    def until(self, *kinds):
        while True:
            self.events.append(event := json.loads(self.socket.recv(60)))
            # A refusal repeats the input, however wrong that was.
            sound = {"steer": {"previous_response_id": "", "input": ""}}
            invalid = event.get("error", {}).get("code") == "invalid_input"
            _EVENT.validate_python(event | sound if invalid else event, strict=True)
            if event["type"] in kinds:
                return event
            assert event["type"] not in ("error", "response.steer.failed"), event

    def begun(self):
        return self.until("response.created")["response"]["id"]

    def ended(self):
        return self.until(*ENDS)["response"]

    def told(self, outcome):
        return self.until(f"response.steer.{outcome}")

    def kinds(self):
        return [event["type"].removeprefix("response.") for event in self.events]
