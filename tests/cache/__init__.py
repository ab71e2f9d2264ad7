"""The prefix cache, through the daemon."""
