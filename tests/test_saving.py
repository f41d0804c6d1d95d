import subprocess
import sys

import pytest

from mixnms import saving
from mixnms.saving import write_atomically

# It writes half of a file, and finishes when it reads a line.
WRITER = """
import runpy, sys
with runpy.run_path(sys.argv[1])["write_atomically"](sys.argv[2]) as path:
    path.write_text("content")
    print(flush=True)
    input()
"""


def write_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def writer(tmp_path):
    """Another process, in the middle of writing first.json."""
    command = [sys.executable, "-c", WRITER, saving.__file__, tmp_path / "first.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert list(tmp_path.glob(".draft-*.json"))
        yield process


def test_a_later_write_removes_the_files_of_a_killed_process(tmp_path, writer):
    writer.kill()
    writer.wait()
    (tmp_path / f".draft-{'0' * 32}.npz").touch()  # as version 0.2.0 leaves it
    (tmp_path / ".draft-notes.txt").touch()
    write_text(tmp_path / "second.json", "")
    assert list_names(tmp_path) == [".draft-notes.txt", "second.json"]


def test_a_later_write_keeps_the_files_of_a_live_process(tmp_path, writer):
    write_text(tmp_path / "second.json", "")
    writer.communicate(b"\n")
    assert (tmp_path / "first.json").read_text() == "content"
    assert list_names(tmp_path) == ["first.json", "second.json"]


def test_one_process_may_write_two_files_at_once(tmp_path):
    with write_atomically(tmp_path / "first") as temporary_path:
        temporary_path.write_text("content")
        write_text(tmp_path / "second", "")
    assert list_names(tmp_path) == ["first", "second"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "output").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "output") as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_input_is_not_overwritten_under_another_name(tmp_path, link):
    (tmp_path / "input").touch()
    getattr(tmp_path / "alias", link)(tmp_path / "input")
    with pytest.raises(ValueError, match="is also an input"):
        saving.check_output_path(tmp_path / "alias", [tmp_path / "input"])
