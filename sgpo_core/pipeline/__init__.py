"""Plain functions that give the order of the stages, and hand each its own part of the settings."""
