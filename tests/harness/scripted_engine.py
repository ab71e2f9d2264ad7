"""An engine that speaks the real protocol but does what script.json, in its working folder, says.

The script is read again before every step, so a test can hold the engine at a point and then let it go. Its keys:

    tokens      what each job yields, cut at its max_tokens (default: token 100, up to max_tokens)
    answers     `tokens` for each job, by its seed. A job goes on working until these have a stop token.
    finish      how a job ends that runs out of `tokens` (default "StopToken")
    job_error   a JobError to end with instead
    cached      the cached_tokens to report
    delay       seconds between tokens
    hold_after  jobs go on working, but yield no more than this many tokens
    hold_load   the load goes on working, half done
    load_error  the load fails with this text
    stall       heartbeats go on, but no work gets done
    max_context the context that it has memory for
    version     the protocol version to claim
    gpu         GpuStats to report
"""

from __future__ import annotations

import json
import os
import queue
import socket
import struct
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PAUSE = 0.01


@dataclass
class Job:
    request: dict[str, Any]
    started: bool = False
    yielded: int = 0


def script() -> dict[str, Any]:
    return dict(json.loads(Path("script.json").read_text()))


class Engine:
    def __init__(self) -> None:
        self.socket = socket.socket(fileno=0)
        self.sending = threading.Lock()
        self.inbox: queue.Queue[dict[str, Any]] = queue.Queue()
        self.jobs: dict[int, Job] = {}
        self.work_done = 0

    def send(self, message: Any) -> None:
        body = json.dumps(message).encode()
        with self.sending:
            self.socket.sendall(struct.pack("<I", len(body)) + body)

    def listen(self) -> None:
        stream = self.socket.makefile("rb")
        with open("received.jsonl", "ab", buffering=0) as record:
            while header := stream.read(4):
                body = stream.read(struct.unpack("<I", header)[0])
                record.write(body + b"\n")
                self.inbox.put(json.loads(body))
        os._exit(0)

    def beat(self) -> None:
        while True:
            counts = ["running", "queued", "kv_bytes", "prefix_cache_bytes", "drafted_tokens", "accepted_tokens"]
            tiers = {"ram": {"bytes": 0, "max_bytes": 0}, "disk_written_bytes": 0}
            stats = {**dict.fromkeys(counts, 0), "prefix_cache": tiers, "gpu": script().get("gpu")}
            self.send({"Heartbeat": {"work_done": self.work_done, "stats": stats}})
            time.sleep(0.2)

    def load(self, max_context: int) -> None:
        self.send({"Progress": {"stage": "reading weights", "done_bytes": 1 << 29, "total_bytes": 1 << 30}})
        while (now := script()).get("hold_load") or now.get("stall"):
            self.work_done += not now.get("stall")
            time.sleep(PAUSE)
        if "load_error" in now:
            self.send({"Failed": now["load_error"]})
            os._exit(1)
        context = now.get("max_context", max_context)
        self.send({"Ready": {"device": "a script", "max_context": context, "vram_bytes": 0, "warnings": []}})

    def take_messages(self) -> None:
        while not self.jobs or not self.inbox.empty():
            match self.inbox.get():
                case {"Generate": [number, request]}:
                    self.jobs.pop(request["replaces"], None)
                    self.jobs[number] = Job(request)
                case {"Cancel": number}:
                    self.jobs.pop(number, None)

    def step(self, number: int, job: Job, now: dict[str, Any]) -> bool:
        """Returns whether the job moved on."""
        tokens = now.get("tokens")
        hold_after = now.get("hold_after")
        if "answers" in now:
            tokens = now["answers"].get(str(job.request["sampling"]["seed"]), [])
            hold_after = None if set(tokens) & set(job.request["stop_tokens"]) else len(tokens)
        event: dict[str, Any]
        if not job.started:
            job.started = True
            event = {"Started": {"cached_tokens": now.get("cached", 0)}}
        elif job.yielded == hold_after:
            return False
        elif tokens is not None and job.yielded >= len(tokens):
            event = {"Failed": now["job_error"]} if "job_error" in now else {"Finished": now.get("finish", "StopToken")}
        elif job.yielded == job.request["max_tokens"]:
            event = {"Finished": "MaxTokens"}
        else:
            token = 100 if tokens is None else tokens[job.yielded]
            wanted = job.request["logprobs"]
            logprobs = None if wanted is None else {"chosen": -0.5, "top": [[token, -0.5]] * wanted}
            event = {"Token": {"token": token, "logprobs": logprobs}}
            job.yielded += 1
        if "Finished" in event or "Failed" in event:
            del self.jobs[number]
        self.send({"Job": [number, event]})
        return True

    def run(self) -> None:
        self.send({"Hello": {"version": script().get("version", 8)}})
        for task in (self.listen, self.beat):
            threading.Thread(target=task, daemon=True).start()
        config = self.inbox.get()["Load"]
        self.load(config["max_context"])
        while True:
            self.take_messages()
            now = script()
            running = [] if now.get("stall") else list(self.jobs.items())[: config["parallel"]]
            moved = [self.step(number, job, now) for number, job in running]
            self.work_done += len(running)
            time.sleep(now.get("delay", 0) if any(moved) else PAUSE)


if __name__ == "__main__":
    Engine().run()
