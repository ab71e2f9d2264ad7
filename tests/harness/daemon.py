"""One stratad, with a scratch folder and a notify socket of its own."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

# tests/gpu packs this file, with the programs in bin/, for machines that may have only Python 3.10.
if TYPE_CHECKING:
    from typing import Self

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
BIN = (
    TESTS / "bin" if (TESTS / "bin").exists() else Path(os.environ.get("STRATA_BIN", ROOT / "target/release")).resolve()
)
MODELS = TESTS / "fixtures/models"
EMBEDDERS = TESTS / "fixtures/embedders"
TINY = MODELS / "llama/model.gguf"
PATIENCE = 60
"""Seconds before a wait fails. It only ends a test that would otherwise hang."""

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], what: str, seconds: float = PATIENCE) -> T:
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for: {what}"
        time.sleep(0.01)
    return result


def process_state(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def alive(pid: int) -> bool:
    return process_state(pid) != "Z"


def suspend(pid: int) -> None:
    """Until all its threads have acted on SIGSTOP, SIGTERM still ends a process."""
    os.kill(pid, signal.SIGSTOP)
    threads = f"/proc/{pid}/task"
    wait_for(lambda: all(process_state(int(tid)) == "T" for tid in os.listdir(threads)), "the process to be suspended")


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Reply:
    """A response whose body is read when it is asked for."""

    def __init__(self, response: http.client.HTTPResponse):
        self.status = response.status
        self.headers = response.headers
        self._response = response
        self._text: str | None = None

    @property
    def text(self) -> str:
        """All that `events` has not read."""
        if self._text is None:
            self._text = self._response.read().decode()
        return self._text

    def json(self) -> Any:
        return json.loads(self.text)

    def lines(self) -> Iterator[bytes]:
        return iter(self._response.readline, b"")

    def events(self) -> Iterator[Any]:
        """The JSON of each server-sent event, as it arrives."""
        for line in self.lines():
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))

    def close(self) -> None:
        """Hangs up."""
        self._response.close()


class Daemon:
    """A stratad on a free port, in its own process group unless `own_group=False`.

    Its engine program is a shell script that records each start and then becomes the real engine or, given a
    `script`, scripted_engine.py. With `wrapped=False` stratad starts its engine as it does for users. So that no run
    finds another's prompts, it keeps none on disk unless the flags name a folder, or `disk=True`.
    """

    def __init__(
        self,
        model: str | Path | None,
        *flags: str | Path,
        script: Mapping[str, Any] | None = None,
        wrapped: bool = True,
        default_socket: bool = False,
        own_group: bool = True,
        disk: bool = False,
        env: Mapping[str, str | Path] | None = None,
    ):
        # pytest's own folders are too deep for a socket's path.
        self.folder = Path(tempfile.mkdtemp(prefix="strata-"))
        self.program = self.folder / "engine"
        self.socket = self.folder / "admin.sock"
        self.notes: list[str] = []
        """Every sd_notify assignment so far."""
        self.port = 0
        self.reply_seconds = 2 * PATIENCE
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("STRATA_")}
        folders = dict.fromkeys(["XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"], self.folder)
        own = {"NOTIFY_SOCKET": self.folder / "notify", **folders, **(env or {})}
        self.env = inherited | {name: str(value) for name, value in own.items()}
        self.command: list[str | Path] = [BIN / "stratad", "--port", "0"]
        self.command += ["--model", model] if model else []
        self.command += [] if default_socket else ["--socket", self.socket]
        self.command += ["--engine-program", self.program] if wrapped else []
        self.command += [] if disk or "--cache-dir" in flags else ["--cache-disk", "0"]
        self.command += flags
        self._group: dict[str, Any] = {"process_group": 0} if own_group else {}
        self._scripted = script is not None
        self.script(**script or {})
        self.write_program()
        self._notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notify.bind(re.sub("^@", "\0", self.env["NOTIFY_SOCKET"]))
        self._listener = threading.Thread(target=self._collect_notes, daemon=True)
        self._listener.start()

    def write_program(self, before: str = "") -> None:
        """`before` is shell code that runs ahead of the engine, in the scratch folder."""
        scripted = [sys.executable, "-S", Path(__file__).with_name("scripted_engine.py")]
        engine = shlex.join(map(str, scripted if self._scripted else [BIN / "stratad"]))
        self._replace("engine", f'#!/bin/sh\ncd {self.folder}\necho $$ >> starts\n{before}\nexec {engine} "$@"\n')

    def script(self, **script: Any) -> None:
        """Replaces what the scripted engine does; see scripted_engine.py."""
        self._replace("script.json", json.dumps(script))

    def jobs(self) -> list[dict[str, Any]]:
        """The jobs that the scripted engine has been given."""
        return [message["Generate"][1] for message in self.received() if "Generate" in message]

    def received(self) -> list[dict[str, Any]]:
        """Every message that the scripted engine has been sent."""
        return [json.loads(line) for line in self._lines("received.jsonl")]

    def starts(self) -> list[int]:
        """The pid of every engine so far."""
        return [int(line) for line in self._lines("starts")]

    def start(self) -> Self:
        """Returns once the port is open, or stratad has given up."""
        self.notes.clear()
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._group
            )
        pattern = re.compile(r"listening on http://\S+:(\d+), with the admin socket (\S+)\n")
        wait_for(lambda: self.process.poll() is not None or pattern.search(self.log()), "the port to open")
        if found := pattern.search(self.log()):
            self.port, self.socket = int(found[1]), Path(found[2])
        return self

    def ready(self, seconds: float = PATIENCE) -> Daemon:
        wait_for(lambda: "READY=1" in self.notes or self.process.poll() is not None, "READY=1", seconds)
        assert self.process.poll() is None, f"stratad exited:\n{self.log()}"
        return self

    def exits(self) -> int:
        return self.process.wait(PATIENCE)

    def reaches(self, state: str) -> None:
        wait_for(lambda: self.status()["state"] == state, f"the state {state}")

    def log(self) -> str:
        return (self.folder / "log").read_text("utf-8", errors="replace")

    def logs(self, text: str) -> None:
        wait_for(lambda: text in self.log(), f"{text!r} in the log")

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def request(self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Reply:
        """Sends bytes as they are, and any other body as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.reply_seconds)
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, payload, {"Content-Type": "application/json", **(headers or {})})
        reply = Reply(connection.getresponse())
        if connection.sock:
            # The response now holds the only reference, so closing it hangs up.
            connection.sock.close()
        return reply

    def get(self, path: str, headers: Mapping[str, str] | None = None) -> Reply:
        return self.request("GET", path, None, headers)

    def post(self, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Reply:
        return self.request("POST", path, body, headers)

    def cli(self, *words: str | Path, stdin: str = "", cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        command = [BIN / "strata", "--socket", self.socket, *words]
        return subprocess.run(
            command, input=stdin, cwd=cwd, env=self.env, capture_output=True, text=True, timeout=2 * PATIENCE
        )

    def admin(self, *words: str | Path) -> str:
        """The output of a command that must succeed."""
        done = self.cli(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def status(self) -> dict[str, Any]:
        return dict(json.loads(self.admin("status", "--json")))

    def requests(self) -> list[dict[str, Any]]:
        return list(json.loads(self.admin("requests", "--json")))

    def held(self) -> tuple[int, int]:
        """How many files and threads stratad has."""
        files, threads = (len(os.listdir(f"/proc/{self.process.pid}/{kind}")) for kind in ("fd", "task"))
        return files, threads

    def peak_mib(self) -> int:
        """The most memory that stratad and its present engine have held, added up."""
        pids = [self.process.pid, *self.starts()[-1:]]
        peaks = [re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()) for pid in pids]
        return sum(int(peak[0]) for peak in peaks if peak) >> 10

    def signal_group(self, number: int = signal.SIGTERM) -> None:
        os.killpg(self.process.pid, number)

    def close(self) -> None:
        """The engine follows by its parent-death signal."""
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self._notify.shutdown(socket.SHUT_RD)
        self._listener.join()
        self._notify.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _collect_notes(self) -> None:
        while message := self._notify.recv(4096):
            self.notes += message.decode().removesuffix("\n").split("\n")

    def _lines(self, name: str) -> list[str]:
        path = self.folder / name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def _replace(self, name: str, text: str) -> None:
        draft = self.folder / "draft"
        draft.write_text(text)
        draft.chmod(0o755)
        draft.replace(self.folder / name)
