"""HTTP calls from a command to a server. None follows a redirect, which would leak the key."""

import http.client
import json
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import quote, urlsplit

from serve_app.api.access.keys import is_loopback
from serve_app.errors import DroverError
from serve_app.jobs.endpoint import EndpointConfig

REMEDY = "Start it with `drover serve`, or say where it runs with --address or --url"
_TIMEOUT_S = 15


def get(endpoint: EndpointConfig, path: str) -> Any:
    with call(endpoint, path) as response:
        try:
            return json.load(response)
        except ValueError:
            raise DroverError(f"{endpoint.url}{path} gave no JSON; check the URL") from None


@contextmanager
def call(
    endpoint: EndpointConfig, path: str, body: object = None
) -> Iterator[http.client.HTTPResponse]:
    """A GET, or with a `body` a POST that may take any time. Leaving the context hangs up."""
    url, key = urlsplit(endpoint.url), endpoint.key
    headers = {"content-type": b"application/json"}
    headers |= {"authorization": f"Bearer {key}".encode()} if key else {}
    timeout_s = None if body else _TIMEOUT_S
    try:
        connection = http.client.HTTPConnection(url.netloc, timeout=timeout_s)
        if url.scheme == "https":
            # A server's certificate names it as others reach it, and not as 127.0.0.1.
            trust = ssl._create_unverified_context() if is_loopback(url.hostname or "") else None
            connection = http.client.HTTPSConnection(url.netloc, timeout=timeout_s, context=trust)
        with closing(connection):
            method, data = ("POST", json.dumps(body).encode()) if body else ("GET", None)
            connection.request(method, quote(url.path, safe="/%") + path, data, headers)
            if (response := connection.getresponse()).status != 200:
                raise _refusal(endpoint, path, response)
            yield response
    except BrokenPipeError:
        raise  # It is standard output that has closed, as under `head`.
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        raise DroverError(f"nothing answers at {endpoint.url} ({error}). {REMEDY}") from None


def _refusal(
    endpoint: EndpointConfig, path: str, response: http.client.HTTPResponse
) -> DroverError:
    if response.status == 401:
        problem = "refused the API key" if endpoint.key else "needs an API key"
        return DroverError(f"{endpoint.url} {problem}; set DROVER_API_KEY to one of its keys")
    try:
        error = json.load(response)["error"]
        if isinstance(error, str):  # Ollama's form, which the terminal's chat gets.
            return DroverError(error)
        said = json.dumps(error["message"])[:300]
    except (ValueError, LookupError, TypeError):
        said = "no error of Drover's"
    advice = "; check the URL and its route prefix" if response.status < 500 else ""
    return DroverError(f"{endpoint.url}{path} answered {response.status} with {said}{advice}")
