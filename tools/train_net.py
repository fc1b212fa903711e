#!/usr/bin/env python
"""Train or evaluate a model. The same as `udaplugins train`."""

import sys

from udaplugins.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
