"""The engine: serves one model from a paged KV pool behind a radix cache."""
