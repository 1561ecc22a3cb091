"""Who may do what: roles, the guards on every call, and a way back in."""
