"""The stages, their cache keys and the order they run in."""
