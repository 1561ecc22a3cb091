"""The control plane: configuration in SQL, its REST API and pages, and the live cache view."""
