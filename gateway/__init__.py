"""The /v1 path: sends each request to the engine that holds its prefix."""
