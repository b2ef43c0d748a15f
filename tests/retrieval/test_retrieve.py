import math
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recsys_spark.config import RetrievalSettings
from recsys_spark.retrieval.attributes import tokenize_attributes
from recsys_spark.retrieval.interactions import Interactions
from recsys_spark.retrieval.members import plan_members
from recsys_spark.retrieval.quality import compute_ranking_metrics
from recsys_spark.stages import retrieve
from tests.support.commands import read_json, run_cli_successfully, run_expecting_usage_error

USER_COUNT, GENRE_COUNT, ITEMS_PER_GENRE, TRAIN_ITEMS_PER_USER = 240, 6, 15, 9
NON_NEURAL_FLAGS = ("--set", "retrieval.models=[als,popular]", "--set", "retrieval.als.rounds=3")


@pytest.fixture
def flags(spark, tmp_path):
    """Write data in which each user interacts with one genre. The last item is the test set."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        (f"{user:03}", f"g{user % GENRE_COUNT}-{item}", 1_700_000_000 + step)
        for user in range(USER_COUNT)
        for step, item in enumerate(rng.permutation(ITEMS_PER_GENRE)[: TRAIN_ITEMS_PER_USER + 1])
    ).set_axis(["viewer", "film", "event_time"], axis=1)
    is_last = rows.event_time == rows.event_time.max()
    rows[~is_last].to_csv(tmp_path / "train.csv", index=False)
    rows[is_last].to_csv(tmp_path / "test.csv", index=False)
    return (
        *("retrieve", "--interactions", tmp_path / "train.csv", "--test", tmp_path / "test.csv"),
        *("--artifact-dir", tmp_path, "--top-k", 10),
        *("--set", "tables.interactions.columns={user_id: viewer, item_id: film}"),
        *("--set", "retrieval.factors=6"),
    )


def read_lists(artifact_directory):
    rows = pd.read_parquet(artifact_directory / "retrieval/lists").sort_values("rank")
    return rows.groupby("user_id").item_id.agg(list)


def read_trained_members(capsys):
    lines = capsys.readouterr().out.splitlines()
    return {line.split()[1] for line in lines if line.startswith("  trained")}


@pytest.mark.nightly
def test_retrieve_excludes_seen_items_applies_candidates_and_reuses_members(
    flags, tmp_path, capsys
):
    assert "without --predict-only" in run_expecting_usage_error(
        capsys, *flags, *NON_NEURAL_FLAGS, "--predict-only"
    )
    (tmp_path / "template.csv").write_text("profile_id\nnew\n007\n")
    run_cli_successfully(*flags, *NON_NEURAL_FLAGS, "--template", tmp_path / "template.csv")
    actual, train = read_lists(tmp_path), pd.read_csv(tmp_path / "train.csv", dtype=str)
    assert not any(film in actual[viewer] for viewer, film, _ in train.values)
    popular = train.film.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    assert actual["new"] == list(popular.index[:10])
    submission = pd.read_csv(tmp_path / "retrieval/submission.csv", dtype=str)
    assert list(submission.profile_id) == ["new", "007"]

    metrics = read_json(tmp_path / "retrieval/metrics.json")
    test = pd.read_csv(tmp_path / "test.csv", dtype=str)
    hit_rate = np.mean([film in actual[viewer] for viewer, film, _ in test.values])
    assert metrics["test"]["blend"]["hr@10"] == pytest.approx(hit_rate)
    assert hit_rate > 0.9 > 0.3 > metrics["test"]["members"]["popular"]["hr@10"]
    assert metrics["weights"]["als"] > metrics["weights"]["popular"]

    seen_item = train.film[0]
    (tmp_path / "allowed.csv").write_text(f"user_id,item_id\n000,?\n000,g5-1\n000,{seen_item}\n")
    candidate_flags = (
        "--candidates",
        tmp_path / "allowed.csv",
        "--set",
        "retrieval.allow_seen=true",
    )
    capsys.readouterr()
    run_cli_successfully(
        *flags,
        *NON_NEURAL_FLAGS,
        *candidate_flags,
        "--predict-only",
        "--set",
        "retrieval.weights.popular=0",
    )
    assert not read_trained_members(capsys)
    assert read_lists(tmp_path).to_dict() == {"000": [seen_item, "g5-1", "?"]}


def test_error_includes_install_hint_when_pytorch_is_missing(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(retrieve, "find_spec", lambda name: None)
    assert "pip install '.[neural]'" in run_expecting_usage_error(
        capsys, "retrieve", "--artifact-dir", tmp_path
    )


@pytest.mark.extras
def test_neumf_ensemble_reaches_hit_rate_and_trains_only_missing_members(flags, tmp_path, capsys):
    films = [
        (f"g{genre}-{index}", f"genre{genre}|film", index)
        for genre in range(GENRE_COUNT)
        for index in range(ITEMS_PER_GENRE)
    ]
    pd.DataFrame(films, columns=["film", "tags", "year"]).to_csv(tmp_path / "i.csv", index=False)
    flags += ("--items", tmp_path / "i.csv", "--set", "retrieval.folds=2")
    flags += ("--set", "retrieval.models=[neumf,neumf_attributes]")
    flags += ("--set", "retrieval.holdout_seeds=[1]", "--set", "retrieval.bootstrap_seeds=[2]")
    run_cli_successfully(*flags, "--seed", 0, "--fold", 1)
    assert read_trained_members(capsys) == {"neumf-seed0-fold1", "neumf_attributes-seed0-fold1"}
    run_cli_successfully(*flags)
    assert len(read_trained_members(capsys)) == 6
    test, expected = read_json(tmp_path / "retrieval/metrics.json")["test"], read_lists(tmp_path)
    assert len(test["members"]) == 8
    assert min(metrics["hr@10"] for metrics in (test["blend"], *test["members"].values())) > 0.8

    shutil.rmtree(tmp_path / "retrieval/members/neumf-seed2-bootstrap")
    run_cli_successfully(*flags)
    assert read_trained_members(capsys) == {"neumf-seed2-bootstrap"}
    assert read_lists(tmp_path).equals(expected)


@pytest.mark.extras
def test_exported_arrays_reproduce_network_logits():
    import torch

    from recsys_spark.retrieval.neumf import NeuMF, build_mlp_scorer

    tokens = tokenize_attributes(pd.DataFrame({"kind": ["a", "a b", "b", None]}))
    network = NeuMF((3, 4), 5, None, tokens).eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    arrays, (users, items) = network.export_arrays(), np.indices((3, 4))
    actual = arrays["users"] @ arrays["items"].T + build_mlp_scorer(arrays)(
        users.ravel(), items.ravel()
    ).reshape(3, 4)
    expected = network(torch.arange(3), torch.tensor(items))[1].detach()
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


@given(st.lists(st.integers(1, 45), min_size=1, max_size=12), st.integers(0, 9))
def test_newest_items_are_held_out_in_one_fold_and_users_train_in_all_folds(counts, seed):
    users = np.repeat(np.arange(len(counts)), counts)
    recency_ranks = np.concatenate([np.arange(count) for count in counts])
    data = Interactions(users, recency_ranks, (len(counts), 45), 100 - recency_ranks)
    members = plan_members(RetrievalSettings(), False, seed, None)
    splits = [member.split(data) for member in members]
    assert len(splits) == 5
    for train, held_out in splits:
        assert train.counts.all()
        assert (train.counts + held_out.counts == counts).all()
        assert (held_out.items == held_out.recency_ranks).all()
    assert (sum(held_out.counts > 0 for _, held_out in splits) == (np.array(counts) > 1)).all()


def test_weights_decay_with_age_and_are_equal_for_tied_timestamps():
    users, times = np.array([0, 0, 0, 0, 1, 1]), np.array([9, 5, 5, 1, 1, 1])
    weights = Interactions(users, np.arange(6), (2, 6), times).compute_weights(half_weight_age=1)
    assert weights.tolist() == [1, 1 / 2, 1 / 2, 1 / 4, 1, 1]


def test_ranking_metrics_match_expected_values():
    # User 0 has 3 relevant items, of which at most 2 can be in the top k. User 2 has no hit.
    actual = compute_ranking_metrics(
        np.array([0, 0, 1]), np.array([2, 3, 1]), np.array([3, 1, 1, 0]), k=2
    )
    rank_2_discount = 1 / math.log2(3)
    assert actual == pytest.approx(
        {
            "recall@2": (0.5 + 1) / 3,
            "ndcg@2": (rank_2_discount / (1 + rank_2_discount) + 1) / 3,
            "hr@2": 2 / 3,
        }
    )


def test_attributes_are_tokenized_into_shared_words_and_deciles():
    table = pd.DataFrame(
        {"genre": ["Drama|War", "war", "unique", *[None] * 37], "x": np.arange(40) / 2}
    )
    tokens = tokenize_attributes(table).toarray()
    assert tokens.shape == (40, 11)
    assert (tokens[:3] > 0).sum(axis=1).tolist() == [2, 2, 1]
    assert tokenize_attributes(table[["genre"]][2:]) is None
