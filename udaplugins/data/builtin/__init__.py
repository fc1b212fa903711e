"""The datasets that are registered by name."""
