"""Where a request should go: rules, the index of cached prefixes, and the cost of each endpoint."""
