"""Signals to loader workers, under each start method. The workers import no torch."""

import signal
import subprocess
import sys

import pytest

from tests.support import ROOT

SCRIPT = """
import atexit, multiprocessing, subprocess, sys, threading, time
if __name__ == "__main__":  # The first handler runs last.
    atexit.register(lambda: print("exit code", worker.exitcode))
from udaplugins.utils.signals import init_worker_signal_handlers, register_new_workers

def run_worker(connection):
    threading.Thread(target=time.sleep, args=[300], daemon=True).start()  # As BLAS does on import
    connection.send(connection.recv())
    time.sleep(0.5)
    init_worker_signal_handlers(0)
    while True:
        connection.send(connection.recv())

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    connection, worker_connection = context.Pipe()
    worker = context.Process(target=run_worker, args=[worker_connection], daemon=True)
    with register_new_workers():
        worker.start()
    worker_connection.close()
    for _ in range(int(sys.argv[2])):
        for number in sys.argv[3:]:
            subprocess.run(["sh", "-c", f"kill -{number} {worker.pid}"], check=True)
        connection.send("ping")
        connection.recv()
"""


# After one round, the parent exits while another sender's SIGTERM is pending in the worker.
# Three rounds signal the worker before and after its initialization.
@pytest.mark.parametrize("round_count", ["1", "3"])
@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_worker_exits_only_for_parent(tmp_path, monkeypatch, start_method, round_count):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    numbers = [str(int(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    command = [sys.executable, tmp_path / "script.py", start_method, round_count, *numbers]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("exit code 0\n", "")
