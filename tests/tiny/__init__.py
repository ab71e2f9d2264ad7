"""Makes the tiny models in tests/fixtures/models, with what transformers computes for them."""
