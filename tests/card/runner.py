"""Runs each stage as a process with a deadline, and keeps the report up to date."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import TESTS

from .stage import BYPASSES, Settings

SECONDS = {
    "machine": 15,
    "probes": 10,
    "kernels": 70,
    "parity": 80,
    "rates": 25,
    "speed": 150,
    "profile": 30,
    "vulkan": 60,
    "sanitizer": 20,
}
"""In the order of their value. What a stage does not use goes to the next."""
KILL_SECONDS = 2
"""A process that is stuck in the driver may outlive SIGKILL. The run goes on without it."""


class Report:
    def __init__(self, folder: Path, names: list[str]):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "report.json"
        self.log = folder / "log.txt"
        self.log.write_text("")
        self.stages: dict[str, dict[str, Any]] = {name: {"status": "waiting", "results": []} for name in names}
        self.summary: dict[str, Any] = {"version": 1, "status": "running", "error": None}
        self.started = time.monotonic()
        self.save()

    def save(self) -> None:
        seconds = round(time.monotonic() - self.started, 1)
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps({**self.summary, "seconds": seconds, "stages": self.stages}, indent=1))
        draft.replace(self.path)

    def take(self, name: str, line: str) -> None:
        """A line of a stage's output: a result, or what the stage is about to do."""
        stage = self.stages[name]
        result = json.loads(line)
        if "starting" in result:
            stage["doing"] = result["starting"]
            return
        stage["results"].append(result)
        if result.get("error"):
            print(f"  FAILED {result['name']}: {result['error']}", flush=True)
        elif name in ("rates", "speed"):
            print(f"  {line.strip()}", flush=True)


def run_stage(name: str, settings: Settings, report: Report, temporary: Path) -> None:
    stage = report.stages[name]
    started = time.monotonic()
    stage.update(status="running", deadline_seconds=round(settings.deadline - started, 1))
    report.save()
    output = temporary / f"{name}.jsonl"
    command = [sys.executable, "-B", "-m", "card.stages", name, json.dumps(dataclasses.asdict(settings))]
    # The driver compiles the kernels anew, as on a user's first day, and leaves nothing behind.
    own = {"PYTHONPATH": str(TESTS), "TMPDIR": str(temporary), "CUDA_CACHE_PATH": str(temporary / "kernels")}
    with open(output, "w") as sink, open(output) as source, open(report.log, "a") as log:
        print(f"==== {name}", file=log, flush=True)
        process = subprocess.Popen(
            command, env=os.environ | own, stdin=subprocess.DEVNULL, stdout=sink, stderr=log, start_new_session=True
        )
        try:
            unread = ""
            while True:
                code = process.poll()
                *lines, unread = (unread + source.read()).split("\n")
                for line in lines:
                    report.take(name, line)
                if lines:
                    report.save()
                if code is not None or time.monotonic() > settings.deadline:
                    break
                time.sleep(0.05)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(KILL_SECONDS)
            stage.update(status="interrupted", seconds=round(time.monotonic() - started, 1))
    conclude(stage, code)
    print(f"{name}: {stage['status']} in {stage['seconds']} s, {len(stage['results'])} results", flush=True)
    if "error" in stage:
        print(f"  {stage['error']}", flush=True)


def conclude(stage: dict[str, Any], code: int | None) -> None:
    doing = stage.pop("doing", "its start")
    if code is None:
        stage.update(status="timeout", error=f"the deadline came during: {doing}")
    elif code != 0:
        stage.update(status="failed", error=f"it ended with the status {code} during: {doing}; see log.txt")
    elif any(result.get("error") for result in stage["results"]):
        stage["status"] = "failed"
    elif all("skipped" in result for result in stage["results"]):
        stage["status"] = "skipped"
    else:
        stage["status"] = "passed"


def run_stages(arguments: argparse.Namespace, report: Report, models: str, temporary: Path) -> None:
    deadline = time.monotonic()
    for name in report.stages:
        own_seconds = arguments.deadline.get(name)
        deadline = deadline + SECONDS[name] if own_seconds is None else time.monotonic() + own_seconds
        settings = Settings(
            models, deadline, arguments.small, arguments.card, arguments.gpu_bypass, arguments.layers, arguments.vulkan
        )
        run_stage(name, settings, report, temporary)
        for result in report.stages[name]["results"]:
            if result.get("no_gpu"):
                report.summary["error"] = result["error"]
                return


def stage_deadline(text: str) -> tuple[str, float]:
    name, _, seconds = text.partition("=")
    if name not in SECONDS or not seconds.isdigit():
        raise argparse.ArgumentTypeError(f"use a stage and whole seconds, such as speed=600, and not {text!r}")
    return name, float(seconds)


def parse(words: list[str], description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu", description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(SECONDS)} (default: all)")
    add("--out", type=Path, default=Path("gpu-report"), metavar="DIR", help="default: gpu-report")
    # /tmp is often in RAM.
    scratch = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else "/tmp")
    add("--scratch", default=scratch, metavar="DIR", help="for 11 GB of models")
    add("--vulkan", action="store_true", help="run every stage through Vulkan, as a card from AMD or Intel needs")
    add("--card", type=int, metavar="N", help="the GPU's number, as for stratad (default: the fastest)")
    add("--gpu-bypass", action="append", default=[], choices=BYPASSES, help="run without this; may be repeated")
    add(
        "--layers",
        type=int,
        choices=range(4, 49, 4),
        metavar="N",
        help="of the timed model (default: 48, if RAM allows)",
    )
    add("--deadline", action="append", default=[], type=stage_deadline, metavar="STAGE=SECONDS")
    add("--small", action="store_true", help="rehearse every stage on tiny sizes, whose speeds mean nothing")
    arguments = parser.parse_args(words)
    arguments.deadline = dict(arguments.deadline)
    for name in arguments.stages:
        if name not in SECONDS:
            parser.error(f"there is no stage {name!r}; choose from {', '.join(SECONDS)}")
    return arguments


def main(words: list[str], description: str) -> int:
    arguments = parse(words, description)
    names = [name for name in SECONDS if name in ("machine", *arguments.stages) or not arguments.stages]
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    try:
        report = Report(arguments.out, names)
    except OSError as error:
        sys.exit(f"cannot write the report: {error}; --out names another folder")
    try:
        # Sockets need a short path, and models a large disk.
        with (
            tempfile.TemporaryDirectory(prefix="strata-gpu-", dir="/tmp") as temporary,
            tempfile.TemporaryDirectory(prefix="strata-gpu-", dir=arguments.scratch) as models,
        ):
            run_stages(arguments, report, os.path.abspath(models), Path(temporary))
    except KeyboardInterrupt:
        report.summary["error"] = "the run was interrupted"
    except OSError as error:
        report.summary["error"] = f"{error}; --scratch and --out name other folders"
    for stage in report.stages.values():
        if stage["status"] == "waiting":
            stage["status"] = "not run"
    passed = all(stage["status"] in ("passed", "skipped") for stage in report.stages.values())
    report.summary["status"] = "passed" if passed else "failed"
    report.save()
    print(f"{report.summary['error'] or report.summary['status']}; the report is {report.path}")
    return 0 if passed else 1
