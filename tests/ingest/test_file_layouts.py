"""Each row in the files of a table is read exactly once, and no other row is read."""

import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
from deltalake import DeltaTable, write_deltalake

from recsys_spark.errors import UserError
from recsys_spark.ingest.readers.header import ReadOptions, find_header
from tests.support.commands import run_cli_successfully
from tests.support.tables import LOG, make_displays, read_events, read_input, write_tables

pytestmark = pytest.mark.usefixtures("spark")

DISPLAYS = make_displays(100)


def write_file(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        rows.to_parquet(path, index=False)
    elif path.suffix == ".jsonl":
        rows.to_json(path, orient="records", lines=True, date_format="iso", date_unit="us")
    else:
        rows.to_csv(path, index=False)


@pytest.mark.parametrize(
    "names",
    [
        ("a.jsonl", "late/b.jsonl"),
        ("dt=2025-03-03/a.parquet", "latest.parquet"),
        ("2025/06/01/a.parquet", "2025/06/b.parquet"),
        ("hour=10:00/a:1.csv", "_day=2 [x]/b.csv"),
        ("10:00/a:1.parquet", "b+%20.parquet"),
    ],
)
def test_directory_is_read_recursively(tmp_path, names):
    for name, rows in zip(names, (DISPLAYS[:40], DISPLAYS[30:]), strict=True):
        write_file(tmp_path / LOG / name, rows)
    assert len(read_events(tmp_path)) == 100, "the ten rows in both files count once"


@pytest.mark.parametrize("path", ["events", "events/*/*.csv"])
def test_partition_directories_become_columns(tmp_path, path):
    for ad_id, rows in DISPLAYS.groupby("ad_id"):
        write_file(tmp_path / f"events/ad_id={ad_id}%3A é/10:00.csv", rows.drop(columns="ad_id"))
    actual = read_events(tmp_path, f"tables.{LOG}.path={path}").sort_values("ts").ad_id
    assert list(actual) == list(DISPLAYS.ad_id + ": é")


def test_data_and_artifact_directories_may_contain_colon(tmp_path):
    write_file(tmp_path / f"10:00 [1]/{LOG}.parquet", DISPLAYS)
    with pytest.raises(UserError, match="has a colon and one of"):
        read_input(tmp_path / "10:00 [1]")
    (tmp_path / "10:00 [1]").rename(tmp_path / "10:00")
    directories = ("--data-dir", tmp_path / "10:00", "--artifact-dir", tmp_path / "11:00")
    run_cli_successfully("segments", *directories)
    run_cli_successfully(
        "experiment", "--assign", "--users", tmp_path / "11:00/segments/users", *directories
    )
    assignment = pd.read_parquet(tmp_path / "11:00/experiments/experiment/assignment")
    assert set(assignment.user_id) == set(DISPLAYS.user_id)


def test_parquet_timestamp_in_year_one_is_rejected(tmp_path):
    rows = DISPLAYS.astype({"event_time": "datetime64[us]"})
    rows.loc[0, "event_time"] = pd.Timestamp("0001-01-01")
    write_file(tmp_path / f"{LOG}.parquet", rows)
    assert len(read_events(tmp_path, "timezone=Europe/Berlin")) == 99
    assert len(pd.read_parquet(tmp_path / "out/rejected" / LOG)) == 1


def test_delta_table_is_read_through_its_log(tmp_path):
    rows = DISPLAYS.assign(ad_id=DISPLAYS.ad_id + ": %")
    write_deltalake(tmp_path / LOG, pa.table(rows), partition_by="ad_id")
    table = DeltaTable(tmp_path / LOG)
    table.delete("user_id = 'u1'")
    table.update({"click": "1"}, predicate="user_id = 'u2'")
    expected = rows.query("user_id != 'u1'")
    actual = read_events(tmp_path).sort_values("ts")
    assert list(actual.ad_id) == list(expected.ad_id)
    assert list(actual.click) == list(expected.click.mask(expected.user_id == "u2", 1))
    with pytest.raises(UserError, match="table in the Delta format"):
        read_input(tmp_path, f"tables.{LOG}.path={LOG}/*/*.parquet")


@pytest.mark.nightly
def test_delta_deletion_vectors_and_column_mapping_are_applied(tmp_path):
    """The table is written by the delta-spark connector."""
    write_file(tmp_path / "source.parquet", DISPLAYS.rename(columns={"user_id": "old_name"}))
    script = f"""
from pyspark.sql import SparkSession
spark = SparkSession.builder.config(map={{
    "spark.master": "local[1]",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": 1,
    "spark.databricks.delta.snapshotPartitions": 1,
    "spark.jars.packages": "io.delta:delta-spark_4.3_2.13:4.5.0",
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}}).getOrCreate()
table = "delta.`{tmp_path / LOG}`"
spark.sql(f'''CREATE TABLE {{table}} USING delta PARTITIONED BY (ad_id) TBLPROPERTIES (
    'delta.enableDeletionVectors' = true, 'delta.columnMapping.mode' = 'name')
    AS SELECT * FROM parquet.`{tmp_path}/source.parquet`''')
spark.sql(f"ALTER TABLE {{table}} RENAME COLUMN old_name TO user_id")
spark.sql(f"DELETE FROM {{table}} WHERE user_id LIKE 'u1%'")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert any((tmp_path / LOG).rglob("deletion_vector_*"))
    actual = read_events(tmp_path).sort_values("ts")[["user_id", "ad_id"]]
    expected = DISPLAYS[~DISPLAYS.user_id.str.startswith("u1")][["user_id", "ad_id"]]
    assert actual.to_numpy().tolist() == expected.to_numpy().tolist()


@pytest.mark.parametrize("path", ["lake", "lake/table", "lake/table/data"])
@pytest.mark.parametrize(
    ("marker", "table_format"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_iceberg_and_hudi_are_never_read_as_plain_files(tmp_path, path, marker, table_format):
    write_file(tmp_path / "lake/table/data/a.parquet", DISPLAYS)
    write_file(tmp_path / "lake/table" / marker, DISPLAYS[:0])
    with pytest.raises(UserError, match=f"lake/table holds a table in the {table_format} format"):
        read_input(tmp_path, f"tables.{LOG}.path={path}")


@pytest.mark.parametrize(
    ("first_row", "expected_headers", "is_data"),
    [
        ("1,8030,pv,1700756250", ["user_id"], True),
        ("1,8030,pv,1700756250", ["1", "8030", "1700756250"], True),
        ("u,a,click,2025-03-10 10:00", ["user_id", "click"], True),
        ("u,a", ["column_1", "column_2"], True),
        ("0.5,1.5", ["user_id"], True),
        ("user_id,238471001,238471002", ["user_id"], False),
        ("uid,item", ["user_id"], False),
        (",0,1,2", ["user_id"], False),
        ("user_id,2024,2025-03-10", ["user_id"], False),
    ],
)
def test_first_row_is_recognised_as_data(first_row, expected_headers, is_data):
    assert find_header([first_row.split(",")], ReadOptions(expected_headers)).is_data == is_data


def test_first_row_is_kept_when_file_has_no_header(tmp_path):
    DISPLAYS.to_csv(tmp_path / f"{LOG}.csv", index=False, header=False)
    columns = "{user_id: column_1, event_time: column_2, ad_id: column_3, click: column_4}"
    assert len(read_events(tmp_path, f"tables.{LOG}.columns={columns}")) == 100
    with pytest.raises(UserError, match="it has: column_1, column_2"):
        read_input(tmp_path, f"tables.{LOG}.header=false")


def test_hidden_sheets_are_skipped_and_formula_errors_are_rejected(tmp_path):
    write_tables(tmp_path, user_app_behavior=DISPLAYS)
    with xlsxwriter.Workbook(tmp_path / "product.xlsx") as workbook:
        visible, hidden = workbook.add_worksheet(), workbook.add_worksheet()
        for sheet, product_id in ((visible, "p"), (hidden, "old")):
            sheet.write_row(0, 0, ["product_id", "price", "category"])
            sheet.write_row(1, 0, [product_id, 1, "food"])
        hidden.hide()
        visible.write_column(2, 0, ["q", "r"])
        visible.write_formula(2, 1, "=1/0", None, "#DIV/0!")
        visible.write_formula(3, 2, "=#REF!", None, "#REF!")
    products = read_input(tmp_path, "max_rejected_share=0.7").tables["product"].cleaned.rows
    assert products.to_table()["product_id"].to_pylist() == ["p"]
    assert set(pd.read_parquet(tmp_path / "out/rejected/product").product_id) == {"q", "r"}


@pytest.mark.parametrize(
    ("resolution", "columns", "expected_count"),
    [
        ("D", {}, 200),
        ("min", {}, 200),
        ("us", {}, 100),
        ("D", {"request_id": range(100)}, 100),
        ("D", {"event_id": range(100)}, 100),
        ("D", {"event_id": None}, 200),
    ],
)
def test_equal_rows_are_kept_when_times_are_coarse(tmp_path, resolution, columns, expected_count):
    rows = DISPLAYS.assign(event_time=DISPLAYS.event_time.dt.floor(resolution), **columns)
    write_tables(tmp_path, user_app_behavior=pd.concat([rows, rows]))
    assert len(read_events(tmp_path)) == expected_count


def test_numeric_header_is_removed_from_every_file(tmp_path):
    for name, rows in (("a.csv", DISPLAYS[:40]), ("b.csv", DISPLAYS[40:])):
        write_file(tmp_path / LOG / name, rows.set_axis(range(4), axis=1))
    mapping = f'tables.{LOG}.columns={{user_id: "0", event_time: "1", ad_id: "2", click: "3"}}'
    assert len(read_events(tmp_path, mapping, "max_rejected_share=0")) == 100
