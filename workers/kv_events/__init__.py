"""Mirrors the cache of a hosted vLLM or SGLang from its KV events, and reports it on the bus."""
