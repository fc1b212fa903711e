"""Formats of labeling tools that draw polygons and other shapes."""
