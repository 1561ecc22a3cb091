"""The ACE engine's speed, memory and quality."""
