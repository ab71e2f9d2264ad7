"""Runs the built programs and watches them from outside, as a supervisor or a client would."""

from .daemon import BIN, EMBEDDERS, MODELS, ROOT, TESTS, TINY, Daemon, Reply, alive, listening, suspend, wait_for

__all__ = [
    "BIN",
    "EMBEDDERS",
    "MODELS",
    "ROOT",
    "TESTS",
    "TINY",
    "Daemon",
    "Reply",
    "alive",
    "listening",
    "suspend",
    "wait_for",
]
