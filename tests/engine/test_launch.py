"""The launcher's checks and exit codes, and joining the process group."""

import multiprocessing
import os
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch

from tests.cli.errors import get_error_message
from tests.support import build_tiny_arguments, build_tiny_config
from udaplugins.cli import main
from udaplugins.cli.exits import handle_cli_errors
from udaplugins.engine import launch
from udaplugins.utils import InputError, RetryableError

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--num-gpus=3", "multiple of 3"),
        ("--num-machines=2", "needs --dist-url"),
        ("--machine-rank=1", "must be 0 to 0"),
    ],
)
def test_train_rejects_invalid_launch_option(option, message):
    assert message in get_error_message("train", option, *build_tiny_arguments({}))


def test_launcher_exits_with_input_error_of_one_rank(tmp_path, capfd, monkeypatch):
    start_processes = partial(launch.mp.start_processes, start_method="fork")  # Skips the imports.
    monkeypatch.setattr(launch.mp, "start_processes", start_processes)
    (tmp_path / "last_checkpoint").touch()  # Only rank 0 checks for an earlier run.
    with pytest.raises(SystemExit) as raised:
        main(["train", "--num-gpus=2", *build_tiny_arguments({"OUTPUT_DIR": tmp_path})])
    stderr = capfd.readouterr().err
    assert raised.value.code == 1 and "Traceback" not in stderr
    assert "already holds a run" in stderr and "Rank 1 lost its connection" in stderr


def exit_after_delay(delay, exit_code):
    time.sleep(delay)
    if exit_code < 0:
        signal.raise_signal(-exit_code)
    os._exit(exit_code)


@pytest.mark.parametrize(
    ("delays_and_codes", "expected_code", "is_kill_reported"),
    [
        ([(0, 75), (0.3, 1)], 1, False),
        ([(0, 75), (0.3, 3)], 3, False),
        ([(0, -signal.SIGKILL), (0.3, 3)], 3, False),
        ([(0, 75), (0.3, -signal.SIGKILL)], 75, True),
        ([(0, 75), (0, 75)], 75, False),
        ([(0, 0), (0.3, 3)], 3, False),
        ([(0, 3), (600, 0)], 3, False),  # The second is blocked in a collective.
    ],
)
def test_wait_for_ranks_exits_with_code_of_root_cause(
    monkeypatch, capsys, delays_and_codes, expected_code, is_kill_reported
):
    monkeypatch.setattr(launch, "_EXIT_TIMEOUT_SECONDS", 2)
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=exit_after_delay, args=x) for x in delays_and_codes]
    for process in processes:
        process.start()
    with pytest.raises(SystemExit) as raised, handle_cli_errors():
        launch._wait_for_ranks(processes)
    assert raised.value.code == expected_code
    assert ("killed by signal 9" in capsys.readouterr().err) == is_kill_reported
    for process in processes:
        process.join(30)
        assert not process.is_alive()


@pytest.fixture
def launched_config(monkeypatch, tmp_path):
    """A config in the environment of the first of two ranks, with a file for the rendezvous."""
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("UDAPLUGINS_DIST_URL", (tmp_path / "rendezvous").as_uri())
    return build_tiny_config()


@pytest.mark.parametrize(
    ("variable", "value", "hint", "wrong_hint"),
    [
        ("GLOO_SOCKET_IFNAME", "missing0", "set GLOO_SOCKET_IFNAME", "free port"),
        ("UDAPLUGINS_DIST_URL", "tcp://127.0.0.1", "--dist-url", "GLOO_SOCKET_IFNAME"),
        ("UDAPLUGINS_DIST_URL", "auto", "--dist-url", "GLOO_SOCKET_IFNAME"),
    ],
)
def test_join_process_group_names_invalid_setting(
    launched_config, monkeypatch, variable, value, hint, wrong_hint
):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=hint) as error:
        launch.join_process_group(launched_config)
    assert wrong_hint not in str(error.value)


def test_join_process_group_reports_network_error_as_retryable(launched_config, monkeypatch):
    error = torch.distributed.DistNetworkError("The client socket has timed out")
    monkeypatch.setattr(torch.distributed, "rendezvous", mock.Mock(side_effect=error))
    with pytest.raises(RetryableError, match="timed out"):
        launch.join_process_group(launched_config)


def test_join_process_group_aborts_before_destroying_at_exit(launched_config, monkeypatch):
    calls, exit_handlers = mock.Mock(), []
    monkeypatch.setattr(launch, "atexit", mock.Mock(register=exit_handlers.append))
    monkeypatch.setattr(torch.distributed, "init_process_group", mock.Mock())
    launch.join_process_group(launched_config)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "group", mock.Mock(WORLD=calls))
    monkeypatch.setattr(torch.distributed, "destroy_process_group", calls.destroy)
    (exit_handler,) = exit_handlers
    exit_handler()
    assert calls.mock_calls == [mock.call.abort(), mock.call.destroy()]
