"""A stand-in for LangSearch, on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

KEY = "stand-in-key"
PAGES = [
    {"name": "Tides", "url": "https://a.example/tides", "snippet": "Moon", "summary": "The moon."},
    {"name": "Waves", "url": "https://b.example/waves", "snippet": "The wind.", "summary": None},
]
SILENCE = object()


def found(pages):
    return 200, {"code": 200, "data": {"webPages": {"value": pages}}}, {}


@contextmanager
def search_service():
    """`plan` holds the next answers: (status, body, headers) or SILENCE. Then it finds PAGES."""
    service, closing = SimpleNamespace(plan=[], asked=[]), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            service.asked.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            answer = service.plan.pop(0) if service.plan else found(PAGES)
            if self.headers["authorization"] != f"Bearer {KEY}":
                answer = 401, {"code": "401"}, {}
            if answer is SILENCE:
                closing.wait()
                return
            status, body, headers = answer
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in (headers | {"content-length": str(len(data))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1/web-search"
        service.env = {"LANGSEARCH_URL": url, "LANGSEARCH_API_KEY": KEY, "ENABLE_TOOLS": "True"}
        try:
            yield service
        finally:
            closing.set()
            server.shutdown()
