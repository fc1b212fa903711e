"""The built-in adaptation objectives."""
