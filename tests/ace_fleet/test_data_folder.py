import pytest

from ace_fleet.data_folder import DataFolder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_is_the_same_however_its_file_was_saved(tmp_path, encoding):
    (tmp_path / "secret_key").write_text("0123456789abcdef\r\n", encoding)
    assert DataFolder(tmp_path).secret() == "0123456789abcdef"
