"""Real coding agents against a scripted model."""
