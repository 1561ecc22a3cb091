"""Work on the database outside any request: first start, backup and password reset."""
