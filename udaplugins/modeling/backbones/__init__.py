"""Encoders. Each returns four channels-last maps, `res2` to `res5`."""
