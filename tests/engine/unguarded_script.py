"""A user's script, for test_fault_tolerance.py: no `__main__` guard, and a dataset of closures."""

import os
import signal
import sys
from pathlib import Path

from udaplugins.data import build_train_loader, open_dataset, register_dataset
from udaplugins.engine import load_config, train
from udaplugins.utils import handle_stop_signals

print("script started", flush=True)
source = open_dataset(sys.argv[1])
register_dataset("mine", lambda: source.records, source.classes, lambda r: source.read_label(r))
cfg = load_config(sys.argv[3], sys.argv[4:])
print("scores:", *train(cfg), flush=True)

batches = iter(build_train_loader(load_config(Path(cfg.OUTPUT_DIR, "config.yaml"))))
with handle_stop_signals(lambda number: None):
    os.killpg(0, signal.SIGUSR1)
    for _ in range(10):  # More batches than the workers have prefetched
        next(batches)
raise RuntimeError("uncaught while the workers are alive")
