"""A Hugging Face hub on loopback, with the faults that a real one has."""

from __future__ import annotations

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c0ffee" * 6 + "c0de"
WEIGHTS = (".safetensors", ".gguf")


class Hub(ThreadingHTTPServer):
    """Serves `files` as the repository owner/tiny. The faults apply to weights only."""

    def __init__(self, home: Path):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files: dict[str, bytes] = {}
        self.token: str | None = None
        self.cut_after: int | None = None
        """Each answer breaks off after this many bytes."""
        self.stall_after: int | None = None
        """Each answer pauses after this many bytes, until `released` is set."""
        self.released = threading.Event()
        self.corrupt = False
        self.damaged: dict[str, bytes] = {}
        """What is sent in the place of a small file."""
        self.ignore_ranges = False
        self.status = 200
        self.limits: list[dict[str, str]] = []
        """The headers of a 429 for each of the next requests."""
        self.sent_bytes = 0
        """Of weights."""
        self.storage: Hub | None = None
        """Weights are redirected there, and then once more within it."""
        self.logins: set[str | None] = set()
        """Every `Authorization` that has come."""
        self.calls = 0
        self.offsets: list[int] = []
        """Where each download of weights began."""
        self.home = home
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": home / "huggingface",
            "XDG_CACHE_HOME": home,
            **dict.fromkeys(["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"], ""),
        }
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def offer(self, folder: Path, *patterns: str) -> None:
        self.files |= {path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)}

    def close(self) -> None:
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Clients are killed on purpose."""


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        hub = self.server
        hub.calls += 1
        hub.logins.add(self.headers["Authorization"])
        name = self.path.removeprefix(f"/owner/tiny/resolve/{COMMIT}/")
        if hub.limits:
            self.answer(429, b"Slow down", **hub.limits.pop(0))
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401, b"Invalid credentials")
        elif self.path == "/api/models/owner/tiny/revision/main":
            listing = {"sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
            self.answer(200, json.dumps(listing).encode())
        elif hub.storage and name.endswith(WEIGHTS):
            self.answer(302, b"", Location=f"http://127.0.0.1:{hub.storage.server_port}/hop{self.path}")
        elif self.path.startswith("/hop/"):
            self.answer(307, b"", Location=self.path.removeprefix("/hop"))
        elif name not in hub.files:
            self.answer(404, b"Not found")
        elif name.endswith(WEIGHTS) and self.command == "GET":
            self.send_weights(hub.files[name])
        else:
            content = hub.files[name]
            as_git = hashlib.sha1(b"blob %d\0" % len(content) + content)
            digest = hashlib.sha256(content) if name.endswith(WEIGHTS) else as_git
            self.answer(200, hub.damaged.get(name, content), ETag=f'"{digest.hexdigest()}"')

    do_HEAD = do_GET

    def send_weights(self, content: bytes) -> None:
        hub = self.server
        if hub.status != 200:
            return self.answer(hub.status, b"Refused")
        start = 0 if hub.ignore_ranges else int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.offsets.append(start)
        rest = (content[:-1] + bytes([content[-1] ^ hub.corrupt]))[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(rest)))
        self.end_headers()
        if (pause := hub.stall_after) is not None:
            self.wfile.write(rest[:pause])
            hub.released.wait()
            rest = rest[pause:]
        rest = rest[: hub.cut_after]
        for at in range(0, len(rest), 1 << 16):
            hub.sent_bytes += self.wfile.write(rest[at : at + (1 << 16)])

    def answer(self, status: int, body: bytes, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_: object) -> None:
        pass
