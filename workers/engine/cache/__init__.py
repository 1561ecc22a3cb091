"""Which slots hold which tokens, in every tier. `PrefixCache` is the one door to it."""
