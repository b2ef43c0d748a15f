import pandas as pd
import pytest

from recsys_spark.credentials import extract_uri_credentials
from recsys_spark.ingest.readers import spreadsheet
from tests.support.commands import run_cli_process, run_expecting_usage_error


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "xlsx", "jsonl", "parquet"])
@pytest.mark.parametrize(
    "content", [b"", b"PAR1\x15\x04\xff\xfe\x00\x01", b"PK\x03\x04\x14\x00\x9c"]
)
def test_error_names_file_when_it_is_empty_or_corrupt(spark, tmp_path, capsys, suffix, content):
    (tmp_path / f"user_app_behavior.{suffix}").write_bytes(content)
    message = run_expecting_usage_error(
        capsys, "profile", "--data-dir", tmp_path, "--artifact-dir", tmp_path / "out"
    )
    assert f"user_app_behavior.{suffix}" in message
    assert len(message.splitlines()) <= 3


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_UNCOMPRESSED_BYTES"])
def test_workbook_is_rejected_when_over_size_limit(spark, tmp_path, capsys, monkeypatch, limit):
    monkeypatch.setattr(spreadsheet, limit, 1000)
    pd.DataFrame({"user_id": ["u"]}).to_excel(tmp_path / "user_app_behavior.xlsx")
    message = run_expecting_usage_error(
        capsys, "profile", "--data-dir", tmp_path, "--artifact-dir", tmp_path / "out"
    )
    assert "limit for spreadsheets. Save it as CSV" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--as-of", "yesterday"], "--as-of 'yesterday' is not an ISO time"),
        (["--as-of", "9999-12-31"], "not in 1971-2089"),
        (["rank", "--as-of", "2025-03-10"], "needs --data-dir"),
        (["recommend", "--user-id", " "], "the id is empty"),
        (["--top-k", "10001"], "from 1 to 10,000"),
        (["simulate", "--out", "s3a://bucket/x"], "local directory"),
        (["simulate", "--out", "README.md/x"], "README.md"),
        (["--data-dir", "hdfs://me:hunter2@host/logs"], "hdfs://***@host/logs contains a password"),
        (["--sett", "spark.hadoop.fs.s3a.secret.key=hunter2"], "takes no --sett"),
    ],
)
def test_invalid_flag_error_is_one_line_without_password(capsys, arguments, message):
    [line] = run_expecting_usage_error(capsys, *arguments).splitlines()
    assert message in line
    assert "hunter2" not in line


def test_invalid_master_url_exits_with_code_2(tmp_path):
    result = run_cli_process("profile", "--master", "nonsense", "--artifact-dir", tmp_path)
    assert result.returncode == 2
    assert "Master must" in result.stderr
    assert "\tat " not in result.stderr


def test_error_omits_conf_content_when_yaml_is_invalid(tmp_path, capsys):
    (conf := tmp_path / "conf.yaml").write_text("spark:\n  my.password: 'hunter2\n")
    assert "hunter2" not in run_expecting_usage_error(capsys, "--conf", conf, "--verbose")


def test_uri_credentials_are_moved_to_spark_options():
    spark_options = {}
    actual = extract_uri_credentials(
        {"files": ["s3a://key:7/c%2Bret@logs/day=1@eu", "a@b"]}, spark_options
    )
    assert actual == {"files": ["s3a://logs/day=1@eu", "a@b"]}
    assert list(spark_options.values()) == ["key", "7/c+ret"]
