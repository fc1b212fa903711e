import pytest
import torch

from udaplugins.modeling import read_tensor_file
from udaplugins.utils import JOURNAL_NAME, InputError, read_journal, write_atomically


def test_write_atomically_keeps_old_file_on_failure(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise OSError("disk full")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_read_journal_skips_truncated_lines(tmp_path):
    assert read_journal(tmp_path) == []
    (tmp_path / JOURNAL_NAME).write_text('\n{"files": ["a"]}\n{"fil\n{"images": []}\n{"ima')
    assert read_journal(tmp_path) == [{"files": ["a"]}, {"images": []}]


def test_read_tensor_file_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Payload()}, tmp_path / "model.pth")
    with pytest.raises(InputError, match="unsafe"):
        read_tensor_file(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept_bytes", [0, 3, 2000])
def test_read_tensor_file_names_truncated_file(tmp_path, kept_bytes):
    path = tmp_path / "model.pth"
    torch.save({"weight": torch.zeros(1000)}, path)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=r"model\.pth is"):
        read_tensor_file(path)


def save_legacy_file(content, path):
    """Save in the format from before PyTorch 1.6."""
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_read_tensor_file_opens_legacy_format(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    content = {
        "state_dict": torch.nn.BatchNorm2d(2).state_dict(),
        "views": [matrix, matrix.T, matrix[1:, 2], matrix[:0], torch.zeros(0)],
        "dtypes": [matrix.half(), matrix.bfloat16(), matrix > 3, torch.nn.Parameter(matrix)],
        "epoch": 3,
    }
    actual = read_tensor_file(save_legacy_file(content, tmp_path / "old.pth"))
    torch.testing.assert_close(actual, content, atol=0, rtol=0)


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_read_tensor_file_runs_no_code_from_legacy_format(tmp_path):
    path = save_legacy_file({"a": CreatesFile(tmp_path / "created")}, tmp_path / "old.pth")
    with pytest.raises(InputError, match="unsafe to load"):
        read_tensor_file(path)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("removed_bytes", [1, 3000])
def test_read_tensor_file_rejects_truncated_legacy_file(tmp_path, removed_bytes):
    path = save_legacy_file({"a": torch.ones(1000)}, tmp_path / "old.pth")
    path.write_bytes(path.read_bytes()[:-removed_bytes])
    with pytest.raises(InputError, match="corrupt or truncated"):
        read_tensor_file(path)
