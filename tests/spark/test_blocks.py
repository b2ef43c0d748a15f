import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recsys_spark.arrays.as_of_index import AsOfIndex
from recsys_spark.arrays.tables import argsort_by_keys
from recsys_spark.spark.block_files import read_blocks, write_blocks
from recsys_spark.spark.blocks import (
    Blocks,
    choose_block_count,
    colocate_blocks,
    return_to_blocks,
    with_block_index,
)
from tests.support.logs import to_blocks

# The range of these timestamps is too large to pack into one int64 with a group code.
TIMES = st.sampled_from([0, 1, 2, 3, 5, 2**61, 2**62])
ROWS = st.lists(st.tuples(st.sampled_from(["a", "b", "c", None]), TIMES, st.integers(-9, 9)))


def make_table(rows):
    schema = pa.schema({"key": pa.string(), "ts": pa.int64(), "value": pa.int64()})
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)


@given(ROWS, ROWS)
def test_as_of_index_matches_reference_loop(facts, rows):
    window = AsOfIndex(make_table(facts), make_table(rows), ["key"]).find_before(
        make_table(rows)["ts"].to_numpy()
    )
    sorted_indices = sorted(range(len(facts)), key=lambda index: facts[index][1])
    for row_index, (key, ts, _) in enumerate(rows):
        earlier = [
            index for index in sorted_indices if facts[index][0] == key and facts[index][1] < ts
        ]
        later = [
            index for index in sorted_indices if facts[index][0] == key and facts[index][1] >= ts
        ]
        assert window.sum("value")[row_index] == sum(facts[index][2] for index in earlier)
        assert window.last[row_index].as_py() == next(reversed(earlier), None)
        assert window.next[row_index].as_py() == next(iter(later), None)


@given(st.lists(st.tuples(st.integers(-2, 2), st.integers(-(2**63), 2**63 - 1), TIMES)))
def test_argsort_by_keys_equals_lexsort(rows):
    keys = np.array(rows, np.int64).reshape(-1, 3).T
    assert argsort_by_keys(*keys).tolist() == np.lexsort(keys[::-1]).tolist()


@pytest.mark.parametrize(
    ("row_count", "slot_count", "expected"),
    [(0, 8, 1), (120_000, 8, 3), (10**6, 8, 8), (5 * 10**6, 8, 16)],
)
def test_block_count_is_multiple_of_slot_count_unless_blocks_are_small(
    row_count, slot_count, expected
):
    assert choose_block_count(row_count, slot_count) == expected


def test_rows_return_to_their_blocks_after_a_shuffle_and_a_parquet_round_trip(spark, tmp_path):
    rows = pa.table({"user_id": list("uvwxyz") * 5, "ad_id": list("abc") * 9 + [None] * 3})
    blocks = to_blocks(rows, 8)  # some blocks are empty
    by_ad = with_block_index(blocks).partition_by(["ad_id"], 3)
    write_blocks(return_to_blocks(by_ad.kernel, by_ad.empty.schema, 8), tmp_path / "out")
    pairs = blocks.zip(read_blocks(spark, tmp_path / "out")).collect()
    assert len(pairs) == 8
    for expected, actual in pairs:
        assert sorted(actual.to_pylist(), key=str) == sorted(expected.to_pylist(), key=str)
    assert spark.read.parquet(str(tmp_path / "out")).count() == 30


def test_colocated_blocks_keep_their_values_and_zip_without_a_new_shuffle(spark):
    values = pa.table({"user_id": [f"u{index}" for index in range(400_000)]})  # several packed rows
    left, right = (to_blocks(rows, 3).persist_to_disk() for rows in (values, values[:1]))
    colocated = colocate_blocks({"left": left, "right": right})
    zipped = colocated["left"].zip(colocated["right"])
    assert zipped.map(lambda pair: tuple(map(len, pair))).collect() == list(
        zip(left.map(len).collect(), right.map(len).collect(), strict=True)
    )
    assert colocated["left"].to_table().sort_by("user_id") == values.sort_by("user_id")
    assert len({id(item.rows) for item in zipped.inputs.values()}) == 1


def test_sum_is_reduced_on_executors_when_there_are_many_blocks(spark):
    blocks = Blocks(spark, 35, lambda index, _: np.array([index, 1]), lambda: np.zeros(2))
    assert blocks.sum().tolist() == [34 * 35 // 2, 35]
