"""vLLM and llama.cpp as real servers, for benchmarks and for the tests of their dialects."""
