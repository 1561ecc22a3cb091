"""`backup` and `restore`: the archive, and what is done with it."""
