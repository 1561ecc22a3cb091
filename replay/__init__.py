"""Replay conversations at any OpenAI-compatible URL, and report what its cache did for them."""
