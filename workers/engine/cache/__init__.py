"""Which slots hold which tokens, in every tier. `PrefixCache` is the entry point."""
