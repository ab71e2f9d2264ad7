"""Unusual surroundings for a program: a terminal, or mounts of its own."""

from __future__ import annotations

import contextlib
import os
import pty
import subprocess
import termios
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import pytest

from .daemon import PATIENCE, wait_for

Command = Sequence[str | Path]
Variables = Mapping[str, str | Path]


class Terminal:
    def __init__(self, command: Command, env: Variables | None = None):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (40, 120))
        self.output = b""
        variables = {**os.environ, "TERM": "xterm", **(env or {})}
        self.process = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=variables)
        os.close(slave)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def type(self, text: str) -> None:
        os.write(self._master, text.encode())

    def shows(self, text: str, times: int = 1) -> None:
        wait_for(lambda: self.output.count(text.encode()) >= times, f"{text!r} on the screen")

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while piece := os.read(self._master, 4096):
                self.output += piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._reader.join()
        os.close(self._master)
        print(self.output[-5000:])


def isolated(command: Command, mounts: str, env: Variables) -> subprocess.CompletedProcess[str]:
    """Runs the command where it sees none of this machine's daemons, after the shell code in `mounts`."""
    hide = 'for folder in /run /tmp/strata-0; do test ! -d "$folder" || mount -t tmpfs none "$folder"; done'
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if subprocess.run([*unshare, hide], capture_output=True).returncode != 0:
        pytest.skip("this system does not allow mount namespaces")
    return subprocess.run(
        [*unshare, f'{hide}\n{mounts}\nexec "$@"', "sh", *command],
        env={"PATH": os.environ["PATH"], **env},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
