"""COCO panoptic and instance JSON."""
