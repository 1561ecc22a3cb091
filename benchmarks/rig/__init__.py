"""A fleet with every role apart, on real servers of its own, for benchmarks and tests to break."""
