import shutil

import pytest

from nadirlab.errors import OutputExistsError
from nadirlab.outputs import OutputGuard


def test_only_unmodified_output_is_replaced(tmp_path):
    path = tmp_path / "nested/result.csv"
    OutputGuard().write_text(path, "first")
    OutputGuard().write_text(path, "second")
    assert path.read_text() == "second"
    path.write_text("second, edited")
    with pytest.raises(OutputExistsError, match=r"result\.csv exists.*--overwrite"):
        OutputGuard().write_text(path, "third")
    assert path.read_text() == "second, edited"
    OutputGuard(overwrite=True).write_text(path, "third")
    assert path.read_text() == "third"


def test_copy_of_an_output_is_preserved(tmp_path):
    OutputGuard().write_text(tmp_path / "result.csv", "detections")
    backup = shutil.copyfile(tmp_path / "result.csv", tmp_path / "backup.csv")
    with pytest.raises(OutputExistsError):
        OutputGuard().write_text(backup, "other")


@pytest.mark.parametrize("create_link", ["symlink_to", "hardlink_to"])
def test_input_is_never_replaced(tmp_path, create_link):
    source, link = tmp_path / "input.json", tmp_path / "link.json"
    OutputGuard().write_text(source, "predictions")
    getattr(link, create_link)(source)
    with pytest.raises(OutputExistsError, match="also an input"):
        OutputGuard(overwrite=True, inputs=[link]).write_text(source, "other")
    assert source.read_text() == "predictions"


def test_hashes_move_with_their_root(tmp_path):
    OutputGuard(root=tmp_path / "study").write_text(tmp_path / "study/figures/a.txt", "first")
    moved = (tmp_path / "study").rename(tmp_path / "moved")
    OutputGuard(root=moved).write_text(moved / "figures/a.txt", "second")
    assert (moved / "figures/a.txt").read_text() == "second"


def test_failed_write_keeps_the_old_output(tmp_path):
    path = tmp_path / "result.csv"
    OutputGuard().write_text(path, "first")
    with pytest.raises(ZeroDivisionError), OutputGuard().write_file(path) as temporary_path:
        temporary_path.write_text("partial")
        raise ZeroDivisionError
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]
    assert OutputGuard().is_unmodified_output(path)
