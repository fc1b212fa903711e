"""From the heads' outputs to a panoptic map."""
