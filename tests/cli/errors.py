"""Checking how a command fails."""

from contextlib import redirect_stderr
from io import StringIO

import pytest

from udaplugins.cli import main


def get_error_message(*arguments, exit_code=1):
    """Run a command that must exit with `exit_code` and no traceback. Return its error message."""
    with redirect_stderr(StringIO()) as stderr, pytest.raises(SystemExit) as raised:
        main(list(map(str, arguments)))
    output = stderr.getvalue()
    assert raised.value.code == exit_code, output
    assert "Traceback" not in output and output.count("udaplugins: error: ") == 1
    return output.partition("udaplugins: error: ")[2]
