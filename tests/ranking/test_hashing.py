"""Exploration draws, samples and stored layouts depend on these exact hash values."""

import pyarrow as pa

from recsys_spark.arrays.hashing import hash_rows


def test_hash_values_are_pinned():
    rows = pa.table({"id": ["user", "کاربر", None], "number": [1, 2, 3]})
    assert hash_rows(rows, ["id"]).tolist() == [
        10651115246608836726,
        4504838645234654066,
        7960286522194355700,
    ]
    assert hash_rows(rows, ["id", "number"], seed=7).tolist() == [
        5503856094993679134,
        17844455454268477853,
        17287833917152823220,
    ]
