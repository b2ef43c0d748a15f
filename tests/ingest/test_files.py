import os
import sys

import pytest

from recsys_spark.ingest.readers.files import glob_files, list_files


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"{a\,b,x\{1\}}.csv", ["a,b.csv", "x{1}.csv"]),
        ("[^a]*.csv", ["day1.csv", "x{1}.csv"]),
        ("{day{1,2},none}.csv", ["day1.csv"]),
    ],
)
def test_glob_follows_spark_syntax(tmp_path, pattern, expected):
    for name in ("a,b.csv", "x{1}.csv", "day1.csv", ".hidden.csv"):
        (tmp_path / name).touch()
    assert [file.name for file in glob_files(f"file://{tmp_path}/{pattern}")] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such a name")
def test_directory_is_listed_when_a_file_name_is_not_utf8(tmp_path):
    names = ["ads.csv", os.fsdecode(b"caf\xe9.txt")]
    for name in names:
        (tmp_path / name).touch()
    assert [file.name for file in list_files(f"file://{tmp_path}")] == names
