"""Publishing the configuration to gateways and workers, and removing parts of it."""
