"""What benchmarks and tests share: fleets, servers, models and load generators."""
