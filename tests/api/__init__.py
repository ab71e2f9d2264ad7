"""The HTTP APIs, from outside."""
