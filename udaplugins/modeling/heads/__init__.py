"""Semantic and instance heads."""
