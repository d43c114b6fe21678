import json

import pytest

from arcray.core.errors import UserError
from arcray.core.storage import atomic_file, atomic_folder, output_folder, read_record, write_record


def test_a_failed_write_leaves_the_old_contents(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/file").write_text("old")
    with pytest.raises(KeyError), atomic_file(tmp_path / "folder/file") as file, atomic_folder(tmp_path / "folder"):
        file.write_text("new")
        raise KeyError
    assert [(path.name, path.read_text()) for path in tmp_path.glob("*/*")] == [("file", "old")]
    assert len(list(tmp_path.iterdir())) == 1


def test_a_record_from_a_later_release_is_refused(tmp_path):
    write_record(tmp_path / "r.json", "run", {"a": 1})
    assert read_record(tmp_path / "r.json", "run") == {"a": 1}
    (tmp_path / "r.json").write_text(json.dumps({"format": "arcray.run", "format_version": 99}))
    with pytest.raises(UserError, match="Upgrade arcray"):
        read_record(tmp_path / "r.json", "run")


def test_an_output_folder_has_one_job_and_none_of_the_users_files(tmp_path):
    with output_folder(tmp_path, "run.json"), pytest.raises(UserError, match="Another job"):
        output_folder(tmp_path, "run.json").__enter__()
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(UserError, match="already holds other files"):
        output_folder(tmp_path, "run.json").__enter__()
