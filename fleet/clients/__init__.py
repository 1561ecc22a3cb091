"""Control's connections to Redis and to a gateway."""
