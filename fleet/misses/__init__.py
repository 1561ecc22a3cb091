"""Why a request missed: what is remembered, how it is judged, and how the verdict is told."""
