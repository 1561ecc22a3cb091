"""Which KV pages hold which tokens. Bookkeeping only: no tensors."""
