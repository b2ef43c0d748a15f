from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from chispa import assert_df_equality
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from recsys_spark.retrieval.blending import blend_lists
from recsys_spark.retrieval.contest import parse_list
from recsys_spark.retrieval.lists import LIST_SCHEMA, Lists, fuse_lists
from recsys_spark.spark.kernels import read_chunks
from tests.support.commands import run_cli_successfully, run_expecting_usage_error

ITEM_LISTS = st.lists(st.integers(0, 7), unique=True, max_size=6)
WEIGHTED_FILES = st.lists(
    st.tuples(st.integers(0, 3), st.tuples(ITEM_LISTS, ITEM_LISTS)), min_size=1, max_size=4
)


@given(WEIGHTED_FILES, st.integers(1, 9))
def test_fuse_lists_matches_exact_fraction_reference(files, k):
    expected = []
    for user in (0, 1):
        scores = {}
        for weight, lists in files:
            for rank, item in enumerate(lists[user], 1):
                scores[item] = scores.get(item, 0) + Fraction(weight, rank)
        expected += [(user, item) for item in sorted(scores, key=lambda item: -scores[item])[:k]]

    def flatten_lists(lists):
        rows = [
            (user_index, rank, item, 0)
            for user_index in (0, 1)
            for rank, item in enumerate(lists[user_index], 1)
        ]
        return Lists(*np.array(rows, int).reshape(-1, 4).T)

    actual = fuse_lists(
        [flatten_lists(lists) for _, lists in files], [weight for weight, _ in files], k
    )
    assert list(zip(actual.users, actual.items, strict=True)) == expected


def test_blend_lists_returns_expected_ranks_and_scores(spark):
    def create_lists(*rows):
        return read_chunks(spark.createDataFrame(rows, "user_id string, rank int, item_id string"))

    first = create_lists(("u", 2, "b"), ("u", 1, "z"), ("v", 1, "z"))
    second = create_lists(("u", 1, "c"), ("u", 5, "b"), ("u", 2, "a"), ("u", 4, "b"))
    expected = [("u", 1, "z", 2.0), ("u", 2, "b", 1.25), ("u", 3, "c", 1.0), ("v", 1, "z", 2.0)]
    assert_df_equality(
        blend_lists([first, second], [2, 1], 3, rows=200_000).to_dataframe(),
        spark.createDataFrame(expected, LIST_SCHEMA),
        ignore_row_order=True,
    )


def test_parse_list_returns_null_unless_value_is_flat_list(spark):
    expected = {
        "[124, 125]": ["124", "125"],
        "[007,9223372036854775808, 6.0]": ["007", "9223372036854775808", "6"],
        "['a', \"b, c\", 3]": ["a", "b, c", "3"],
        "[]": [],
        "[1, [2]]": None,
        "[1] + [2]": None,
        "[__import__('os').getcwd()]": None,
        "[1, 2": None,
        "12": None,
    }
    rows = spark.createDataFrame([(value,) for value in expected], "cell string")
    assert dict(rows.select("cell", parse_list(F.col("cell"))).collect()) == expected


def test_blend_command_accepts_mixed_formats_and_uses_template_order(spark, tmp_path, capsys):
    csv_path, parquet_path, template, output_path = (
        tmp_path / name for name in ("a.csv", "b.parquet", "t.csv", "out.csv")
    )
    csv_path.write_text('profile_id,predicted_list\n1,"[5, 6, 5]"\n-x,[007]\n3,[1]\n', "utf-8-sig")
    pd.DataFrame({"user_id": [1, 1], "rank": [1, 2], "item_id": [6.0, 7.0]}).to_parquet(
        parquet_path
    )
    template.write_text("profile_id,predicted_list\n9,\n-x,\n1,\n")
    run_cli_successfully(
        "blend",
        csv_path,
        parquet_path,
        "--weights",
        1,
        3,
        "--template",
        template,
        "--out",
        output_path,
    )
    assert output_path.read_text().splitlines() == [
        "profile_id,predicted_list",
        "9,[]",
        '\'-x,"[""007""]"',
        '1,"[6, 7, 5]"',
    ]
    setting = f"blend={{files: ['{output_path}'], weights: [2]}}"
    run_cli_successfully("blend", "--set", setting, "--top-k", 1, "--out", tmp_path / "lists")
    actual = pd.read_parquet(tmp_path / "lists").sort_values("user_id")
    assert actual.values.tolist() == [["-x", 1, "007", 2], ["1", 1, "6", 2]]

    assert "2 files need 2 weights" in run_expecting_usage_error(
        capsys, "blend", csv_path, parquet_path, "--weights", 1, "--out", output_path
    )
    assert "would be replaced" in run_expecting_usage_error(
        capsys, "blend", parquet_path, "--out", csv_path
    )
    csv_path.write_text("profile_id,predicted_list\n4,exit()\n")
    assert "list of user 4 is not like" in run_expecting_usage_error(
        capsys, "blend", csv_path, "--out", output_path
    )
    csv_path.write_text("user_id,rank,item_id\n4,1,x\n4,1.5,y\n")
    assert "user 4 has rank 1.5" in run_expecting_usage_error(
        capsys, "blend", csv_path, "--out", output_path
    )
    csv_path.write_text("user_id,rank,item_id\n")
    run_cli_successfully("blend", csv_path, parquet_path, "--out", output_path)
    assert output_path.read_text().splitlines()[1:] == ['1,"[6, 7]"']


@pytest.mark.parametrize("weight", ["-1", "nan", "heavy"])
def test_negative_or_non_numeric_weight_is_rejected(capsys, weight):
    assert "not a number of 0 or more" in run_expecting_usage_error(
        capsys, "blend", "a", f"--weights={weight}"
    )


def test_every_small_parquet_file_contributes_to_the_blend(spark, tmp_path):
    paths = [tmp_path / f"{item}.parquet" for item in "abc"]
    for path in paths:
        pd.DataFrame({"user_id": ["u"], "rank": [1], "item_id": [path.stem]}).to_parquet(path)
    run_cli_successfully("blend", *paths, "--weights", 1, 3, 2, "--out", tmp_path / "blended")
    assert pd.read_parquet(tmp_path / "blended").sort_values("rank").item_id.tolist() == [*"bca"]
