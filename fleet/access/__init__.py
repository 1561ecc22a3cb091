"""Access control: roles, login throttling, body limits and browser security headers."""
