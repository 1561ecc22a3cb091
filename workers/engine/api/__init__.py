"""The OpenAI API, over HTTP and gRPC."""
