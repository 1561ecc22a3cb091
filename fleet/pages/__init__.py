"""The console: one module of views for each subject."""
