"""What control knows and can find out about endpoints: status, drains and tests."""
