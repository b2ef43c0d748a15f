import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs

from recsys_spark.errors import UserError
from recsys_spark.segments.clustering import run_kmeans
from recsys_spark.stages.segments import segment_users
from recsys_spark.steps.inputs.input_files import read_user_vectors
from tests.support.runs import make_run

pytestmark = pytest.mark.usefixtures("spark")

MATRIX = np.array([[0.5, -1.25], [0.0, 1.0], [1e-5, 1234.5]])
TABLE = pd.DataFrame(MATRIX)
WRITERS = {
    "users.npy": lambda path: np.save(path, MATRIX),
    "bare.csv": lambda path: np.savetxt(path, MATRIX, delimiter=","),
    "pandas.csv": TABLE.to_csv,
    "european.csv": lambda path: TABLE.to_csv(
        path, sep=";", decimal=",", header=False, index=False
    ),
    "named.tsv": lambda path: TABLE.add_prefix("f").to_csv(path, sep="\t", index=False),
    "bare.xlsx": lambda path: TABLE.to_excel(path, header=False, index=False),
    "array.parquet": pd.DataFrame({"user_id": [2, 1, 0], "vector": list(MATRIX[::-1])}).to_parquet,
}


def cluster_matrix(tmp_path, matrix, k=None, assign=False):
    np.save(tmp_path / "users.npy", matrix)
    run = make_run(tmp_path / "out")
    segment_users(run, str(tmp_path / "users.npy"), "", k, assign)
    assignments = pd.read_parquet(tmp_path / "out/segments" / ("assigned" if assign else "users"))
    return assignments.astype(int).sort_values("user_id").segment.to_numpy()


@pytest.mark.parametrize("name", WRITERS)
def test_all_matrix_formats_give_same_user_vectors(tmp_path, name):
    WRITERS[name](tmp_path / name)
    actual = dict(read_user_vectors(make_run(tmp_path), str(tmp_path / name)).collect())
    assert actual == {str(row): list(vector) for row, vector in enumerate(MATRIX)}


def test_data_row_equal_to_pandas_header_is_kept(tmp_path):
    (tmp_path / "users.csv").write_text("0,1\n0,1\n10,1\n")
    actual = read_user_vectors(make_run(tmp_path), str(tmp_path / "users.csv")).collect()
    assert dict(actual) == {"0": [0, 1], "1": [10, 1]}


def test_row_indices_are_preserved_when_spark_splits_file(spark, tmp_path):
    np.savetxt(tmp_path / "users.csv", np.arange(3000.0)[:, None] + [0.5, 0], delimiter=",")
    original_setting = spark.conf.get("spark.sql.files.maxPartitionBytes")
    spark.conf.set("spark.sql.files.maxPartitionBytes", 20_000)
    try:
        users = read_user_vectors(make_run(tmp_path), str(tmp_path / "users.csv"))
    finally:
        spark.conf.set("spark.sql.files.maxPartitionBytes", original_setting)
    assert users.select(F.spark_partition_id()).distinct().count() > 3
    assert users.where("user_id = vector[1]").count() == 3000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n,\n3,4\n", "vector of user 1"),
        ("a,b\n1,2\n3,\n", "vector of user 1"),
        ("user_id,a\nu,1\nu,2\n", "'u' is empty or on several"),
    ],
)
def test_invalid_matrix_is_rejected(tmp_path, text, message):
    (tmp_path / "users.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_user_vectors(make_run(tmp_path), str(tmp_path / "users.csv"))


def test_run_kmeans_matches_sklearn_given_same_initial_centres(spark):
    rng = np.random.default_rng(0)
    points, weights, seeds = (
        rng.normal(size=(900, 3)),
        rng.uniform(1, 3, 900),
        np.arange(0, 900, 30),
    )
    expected = KMeans(30, init=points[seeds], n_init=1, max_iter=2).fit(
        points, sample_weight=weights
    )
    actual = run_kmeans(spark, points, weights, seeds, rounds=2)
    np.testing.assert_allclose(actual, expected.cluster_centers_, atol=1e-9)


def test_segments_have_low_inertia_correct_centroids_and_support_assignment(tmp_path):
    matrix = make_blobs(30_000, 8, centers=25, random_state=0)[0] + 1000
    segment = cluster_matrix(tmp_path, matrix, k=40)
    members = pd.DataFrame(matrix).groupby(segment)
    inertia = ((matrix - members.transform("mean").to_numpy()) ** 2).sum()
    assert inertia < 1.02 * KMeans(40, n_init=1, max_iter=20, random_state=0).fit(matrix).inertia_

    centroids = pd.read_parquet(tmp_path / "out/segments/centroids")
    assert centroids["size"].tolist() == members.size().tolist()
    np.testing.assert_allclose(np.stack(centroids.vector), members.mean())

    reassigned = cluster_matrix(tmp_path, matrix[100:150], assign=True)
    assert (reassigned == segment[100:150]).all()
    assert len(pd.read_parquet(tmp_path / "out/segments/users")) == 30_000
    with pytest.raises(UserError, match="has 2 numbers per user"):
        cluster_matrix(tmp_path, MATRIX, assign=True)


def test_new_users_are_matched_by_column_name(tmp_path):
    users = pd.DataFrame({"age": [20, 21, 60, 61], "visits": [60, 61, 20, 21]})
    run, file = make_run(tmp_path), tmp_path / "users.csv"
    users.to_csv(file, index=False)
    segment_users(run, str(file), "", 2, assign=False)
    users[["visits", "age"]].rename(columns=str.upper).to_csv(file, index=False)
    segment_users(run, str(file), "", None, assign=True)
    fitted, assigned = (
        pd.read_parquet(tmp_path / "segments" / name) for name in ("users", "assigned")
    )
    assert dict(assigned.to_numpy()) == dict(fitted.to_numpy())
    users.rename(columns={"age": "income"}).to_csv(file, index=False)
    with pytest.raises(UserError, match="no column 'age'"):
        segment_users(run, str(file), "", None, assign=True)


@pytest.mark.parametrize(
    ("matrix", "expected_count"),
    [(np.arange(100.0)[:, None], 5), (np.ones((900, 2)), 1)],
    ids=["few", "equal"],
)
def test_segment_count_is_reduced_and_logged_when_users_are_few(
    tmp_path, caplog, matrix, expected_count
):
    caplog.set_level("INFO", "recsys_spark")
    segment = cluster_matrix(tmp_path, matrix)
    assert len(set(segment)) == expected_count
    assert f"Made {expected_count} segments, not 500" in caplog.text
