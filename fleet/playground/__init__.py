"""Control's own calls through a gateway: the playground's chat, and sample traffic."""
