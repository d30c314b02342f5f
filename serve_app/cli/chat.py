"""A chat in the terminal."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from serve_app.cli import endpoint_calls
from serve_app.cli.output import console, say, warn
from serve_app.config.home import state_home
from serve_app.errors import DroverError
from serve_app.jobs.endpoint import EndpointConfig

_FENCE = '"""'
_HELP = f"""\
Enter sends. For several lines, paste them, put them between {_FENCE}, or press Alt+Enter.
Ctrl-C stops a reply. /clear forgets the conversation. /bye or Ctrl-D leaves."""
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
Messages = list[dict[str, str]]


def answer(endpoint: EndpointConfig, model: str, messages: Messages) -> None:
    """Prints the reply as it comes. `messages` gains whatever came of it, even if it is stopped."""
    reply, thinking = {"role": "assistant", "content": ""}, False
    try:
        with ExitStack() as waiting:
            if console.is_interactive:
                waiting.enter_context(console.status(""))
            for thought, text in _pieces(endpoint, model, messages):
                waiting.close()
                if thought and console.is_terminal:
                    console.print(_CONTROL.sub("", thought), style="dim", end="")
                    thinking = True
                if text and thinking:
                    console.print()
                    thinking = False
                reply["content"] += text
                print(_CONTROL.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
    finally:
        if reply["content"]:
            messages.append(reply)
            print(flush=True)


def _pieces(endpoint: EndpointConfig, model: str, messages: Messages) -> Iterator[tuple[str, str]]:
    # Ollama's route drops the oldest turns of a chat that outgrows the context.
    with endpoint_calls.call(
        endpoint, "/api/chat", {"model": model, "messages": messages}
    ) as lines:
        for event in map(json.loads, lines):
            if "error" in event:
                raise DroverError(event["error"])
            yield event["message"].get("thinking", ""), event["message"].get("content", "")
            if event["done"]:
                return
    raise DroverError("the server went away during the reply")


def converse(endpoint: EndpointConfig, model: str) -> None:
    session = PromptSession[str](history=_history(), key_bindings=_keys(), multiline=True)
    messages: Messages = []
    say(f"Chatting with {model}. /help has the keys.")
    while True:
        try:
            text = session.prompt(">>> ", prompt_continuation="... ").strip()
        except KeyboardInterrupt:
            say("/bye or Ctrl-D leaves.")
            continue
        except EOFError:
            return
        if text in ("/bye", "/exit", "/quit"):
            return
        if text == "/clear":
            messages.clear()
        elif re.fullmatch(r"/(\w*|\?)", text):
            say(_HELP)
        elif text := _unfenced(text):
            _turn(endpoint, model, messages, text)


def _turn(endpoint: EndpointConfig, model: str, messages: Messages, text: str) -> None:
    messages.append({"role": "user", "content": text})
    try:
        with suppress(KeyboardInterrupt):
            answer(endpoint, model, messages)
    except DroverError as error:
        console.print(f"error: {error}", style="red")
    # Many chat templates refuse two user turns in a row, so an unanswered one is left out.
    if messages[-1]["role"] == "user":
        messages.pop()
    print()


def _unfenced(text: str) -> str:
    fenced = text.startswith(_FENCE)
    return text.removeprefix(_FENCE).removesuffix(_FENCE).strip() if fenced else text


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        text = event.current_buffer.text.strip()
        if text.startswith(_FENCE) and not text.removeprefix(_FENCE).endswith(_FENCE):
            event.current_buffer.newline(copy_margin=False)
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    return keys


def _history() -> History:
    path = state_home() / "history-1"  # The 1 is its format version.
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError as error:
        warn(f"what you type is not kept in {path}: {error.strerror}")
        return InMemoryHistory()
    return FileHistory(path)
