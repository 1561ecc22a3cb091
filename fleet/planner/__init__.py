"""The capacity planner: replays a trace against fleets of several sizes."""
