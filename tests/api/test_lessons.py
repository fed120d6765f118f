"""Writing the notebooks to a folder."""

import pytest

import shardlens as sl
from shardlens.api.lessons import write_lessons
from tools.lessons import NOTEBOOKS, lesson_names


def test_nothing_is_overwritten(tmp_path):
    folder = tmp_path / "my course" / "é"
    written, kept = write_lessons(folder)
    assert ([path.stem for path in written], kept) == (lesson_names(), [])
    written[0].write_text("mine")
    written[1].unlink()
    assert write_lessons(folder) == ([written[1]], [written[0], *written[2:]])
    assert written[0].read_text() == "mine"
    assert written[1].read_bytes() == (NOTEBOOKS / written[1].name).read_bytes()


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(sl.ShardlensError, match="a file has that name"):
        write_lessons(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"
