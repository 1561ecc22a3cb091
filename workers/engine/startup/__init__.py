"""What happens before the first request: find the model, size the pool, report progress."""
