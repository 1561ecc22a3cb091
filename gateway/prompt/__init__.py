"""From a request's body to the hashes of its prompt."""
