"""Which engines exist, and which of them are up."""
