"""Meta-architectures: complete models."""
