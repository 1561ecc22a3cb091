"""Who may do what: roles, and the throttle on guessing passwords."""
