"""Runs the built programs and watches them from outside, as a supervisor or a client would."""

from .daemon import BIN, MODELS, Daemon, Reply, alive, listening, wait_for

__all__ = ["BIN", "MODELS", "Daemon", "Reply", "alive", "listening", "wait_for"]
