import shutil

from cotenant.hbm_guard.closed import holds_closed_code


def test_a_file_that_was_replaced_or_cannot_be_read_counts_as_closed(tmp_path):
    shutil.copy(shutil.which("ls"), tmp_path / "app")
    (tmp_path / "k.ptx").write_text(".version 8.4")
    (tmp_path / "folder").mkdir()
    names = ("app", "k.ptx", "app (deleted)", "folder")
    assert [holds_closed_code(tmp_path / name) for name in names] == [False, False, True, True]
