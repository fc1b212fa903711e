"""Formats with an image file of ids or colors for each image."""
