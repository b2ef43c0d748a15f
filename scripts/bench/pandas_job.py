"""Baseline (a): the same labels, features, models and lists with pandas and scikit-learn.

It reads the simulator's Parquet and has no segments, caption vectors, calibration or checks.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from measuring import LABELS, LEAVES, MAX_DEPTH, TOP_K, TREES, StepTimer, print_report
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score

HOUR, DAY, WINDOW = pd.Timedelta("1h"), pd.Timedelta("1D"), pd.Timedelta("30min")
SESSION = ["user_id", "session_id"]
CATEGORIES = ["creative_type", "main_color", "design_style", "category"]
RANKED_USERS = 2000


def add_prior_totals(rows, facts, keys, sums, prefix):
    """Add the sums of the `facts` strictly before each row. Both must be sorted by `ts`."""
    running = facts.groupby(keys, sort=False, observed=True)[sums].cumsum().add_prefix(prefix)
    running[["ts", *keys]] = facts[["ts", *keys]]
    totals = pd.merge_asof(
        rows[["ts", *keys]], running, on="ts", by=keys, allow_exact_matches=False
    )
    for name in sums:
        rows[prefix + name] = totals[prefix + name].fillna(0).to_numpy()


def read_tables(data_directory: Path):
    log = pd.read_parquet(data_directory / "user_app_behavior.parquet").drop_duplicates()
    log = log.rename(columns={"event_time": "ts"}).sort_values("ts", ignore_index=True)
    orders = pd.read_parquet(data_directory / "user_order.parquet").drop_duplicates()
    orders = orders.rename(columns={"order_time": "ts"}).sort_values("ts", ignore_index=True)
    ads = pd.read_parquet(data_directory / "ads.parquet")
    ads = ads.merge(
        pd.read_parquet(data_directory / "product.parquet"), on="product_id", how="left"
    )
    ads[CATEGORIES] = ads[CATEGORIES].astype("category")
    log["ts"], orders["ts"] = log.ts.dt.as_unit("ns"), orders.ts.dt.as_unit("ns")
    # Integer keys make every later join and group several times faster.
    log["user_id"], users = pd.factorize(log.user_id)
    log["session_id"] = pd.factorize(log.session_id)[0]
    log["ad_id"] = pd.Index(ads.ad_id).get_indexer(log.ad_id)
    orders["user_id"] = users.get_indexer(orders.user_id)
    log["displays"], log["clicks"] = log.event_type == "display", log.event_type == "click"
    return log.drop(columns="event_type"), orders, ads, users


def with_labels(log, orders):
    end, sessions = log.ts.max(), log.groupby(SESSION, sort=False).ts
    log["session_event_index"] = sessions.rank(method="min") - 1
    log["session_elapsed_sec"] = (log.ts - sessions.transform("min")).dt.total_seconds()
    log["closes"] = sessions.transform("max") + WINDOW
    rows = log[log.displays].drop(columns=["displays", "clicks"]).reset_index(drop=True)

    pair = ["user_id", "ad_id"]
    displays = rows[["ts", *pair]].reset_index()
    credited = pd.merge_asof(
        log[log.clicks][["ts", *pair]], displays, on="ts", by=pair, tolerance=WINDOW
    )
    clicked = pd.Series(rows.index.isin(credited["index"].dropna().astype(int)), dtype=float)
    rows["label_click"] = clicked.where(rows.ts + WINDOW <= end)
    order_times = orders[["ts", "user_id"]].assign(placed=orders.ts)
    time_to_order = (
        pd.merge_asof(displays, order_times, on="ts", by="user_id", direction="forward").placed
        - rows.ts
    )
    for name, window in (("24h", DAY), ("7d", 7 * DAY)):
        rows[f"label_order_{name}"] = (
            (time_to_order <= window).astype(float).where(rows.ts + window <= end)
        )
    rows["dwell"] = (rows.closes - WINDOW - rows.ts).dt.total_seconds()
    rows["label_dwell_sec"] = rows.dwell.where(rows.closes <= end)
    split_times = rows.ts.quantile([0.7, 0.85])
    rows["split"] = (rows.ts >= split_times.iloc[0]).astype(int) + (rows.ts >= split_times.iloc[1])
    return rows


class Features:
    """Each method adds a group of features, in place, to `rows` that are sorted by `ts`."""

    def __init__(self, log, displays, orders, ads):
        self.events, self.ads, self.start = log[log.ad_id >= 0], ads, log.ts.min()
        dwells = displays[["user_id", "ad_id", "dwell"]].assign(ts=displays.closes, dwells=1)
        self.dwells = dwells.assign(log_dwell=np.log1p(dwells.dwell)).sort_values("ts")
        self.orders = orders.assign(orders=~orders.duplicated(["user_id", "order_id"]))
        hours = self.events.groupby(self.events.ts.dt.floor("h") + HOUR)[["displays", "clicks"]]
        overall = hours.sum().cumsum()
        self.prior = (overall.clicks + 1) / (overall.displays + 20)

    def add_click_features(self, rows, keys, name):
        add_prior_totals(rows, self.events, keys, ["displays", "clicks"], f"{name}_prior_")
        self.add_smoothed_ctr(rows, name)

    def add_smoothed_ctr(self, rows, name):
        prior = np.r_[0.05, self.prior][self.prior.index.searchsorted(rows.ts, "right")]
        clicks, displays = rows[f"{name}_prior_clicks"], rows[f"{name}_prior_displays"]
        rows[f"{name}_prior_ctr"] = (clicks + 10 * prior) / (displays + 10)

    def add_dwell_features(self, rows, name):
        add_prior_totals(rows, self.dwells, [f"{name}_id"], ["dwells", "dwell", "log_dwell"], "_")
        count = rows.pop("_dwells")
        rows[f"{name}_mean_dwell_sec"] = rows.pop("_dwell") / count
        rows[f"{name}_mean_log_dwell"] = rows.pop("_log_dwell") / count

    def add_user_features(self, rows):
        self.add_click_features(rows, ["user_id"], "user")
        self.add_dwell_features(rows, "user")
        add_prior_totals(rows, self.orders, ["user_id"], ["orders", "quantity"], "prior_")
        rows["avg_items_per_order"] = rows.pop("prior_quantity") / rows.prior_orders
        order_times = self.orders[["ts", "user_id"]].assign(last=self.orders.ts)
        last = pd.merge_asof(
            rows[["ts", "user_id"]], order_times, on="ts", by="user_id", allow_exact_matches=False
        )["last"]
        rows["sec_since_last_order"] = (rows.ts - last).dt.total_seconds()
        days = (rows.ts - self.start) / DAY + 1
        rows["user_displays_per_day"] = rows.user_prior_displays / days
        rows["user_orders_per_day"] = rows.prior_orders / days
        rows["hour"], rows["weekday"] = rows.ts.dt.hour, rows.ts.dt.weekday
        rows["hours_since_noon"], rows["is_weekend"] = (rows.hour + 12) % 24, rows.weekday >= 5

    def add_ad_features(self, rows):
        self.add_click_features(rows, ["ad_id"], "ad")
        self.add_dwell_features(rows, "ad")
        for hours in (1, 24):
            window_start = rows[["ad_id"]].assign(ts=(rows.ts.dt.floor("h") - hours * HOUR))
            add_prior_totals(window_start, self.events, ["ad_id"], ["displays", "clicks"], "")
            for total in ("displays", "clicks"):
                rows[f"ad_{hours}h_prior_{total}"] = rows[f"ad_prior_{total}"] - window_start[total]
            self.add_smoothed_ctr(rows, f"ad_{hours}h")
        for name in (*CATEGORIES, "price"):
            rows[name] = self.ads[name].array.take(rows.ad_id)
        rows["ad_age_sec"] = (
            rows.ts - self.ads.start_time.to_numpy()[rows.ad_id]
        ).dt.total_seconds()
        rows["has_ad_profile"] = 1

    def add_pair_features(self, rows):
        self.add_click_features(rows, ["user_id", "ad_id"], "pair")


def train_models(rows, feature_names):
    models, training_rows = {}, rows[rows.split == 0]
    for target, label in LABELS.items():
        estimator_class = (
            HistGradientBoostingRegressor if target == "dwell" else HistGradientBoostingClassifier
        )
        labelled_rows = training_rows[training_rows[label].notna()]
        model = estimator_class(
            max_iter=TREES, max_leaf_nodes=LEAVES, max_depth=MAX_DEPTH, early_stopping=False
        )
        models[target] = model.fit(
            labelled_rows[feature_names],
            np.log1p(labelled_rows[label]) if target == "dwell" else labelled_rows[label],
        )
    return models


def predict_targets(models, rows):
    ctr, order = (models[target].predict_proba(rows)[:, 1] for target in ("ctr", "order"))
    return {"ctr": ctr, "order": order, "dwell": np.expm1(models["dwell"].predict(rows))}


def main(data_directory: Path, output_directory: Path) -> None:
    timer = StepTimer()
    with timer("features"):
        log, orders, ads, users = read_tables(data_directory)
        rows = with_labels(log, orders)
        features = Features(log, rows, orders, ads)
        for add_features in (
            features.add_user_features,
            features.add_ad_features,
            features.add_pair_features,
        ):
            add_features(rows)
        rows = rows.drop(columns=["closes", "dwell"])
        rows.to_parquet(output_directory / "samples.parquet")
    keys = ("ts", "split", "propensity")
    feature_names = [
        n for n in rows if not (n in keys or n.endswith("_id") or n.startswith("label_"))
    ]
    with timer("train"):
        models = train_models(rows, feature_names)
    with timer("evaluate"):
        held_out_rows = rows[rows.split > 0]
        predicted = pd.DataFrame(
            predict_targets(models, held_out_rows[feature_names]), held_out_rows.index
        )
        predicted.to_parquet(output_directory / "predictions.parquet")
        low, high = (
            predicted[held_out_rows.split == 1].quantile(fraction) for fraction in (0.01, 0.99)
        )
        metrics = {}
        for target in ("ctr", "order"):
            label = held_out_rows[held_out_rows.split == 2][LABELS[target]].dropna()
            metrics[f"{target}_auc"] = roc_auc_score(label, predicted[target][label.index])

    ranking_time = log.ts.max() + pd.Timedelta("1s")
    with timer("snapshot"):
        user_rows = pd.DataFrame({"user_id": range(len(users)), "ts": ranking_time, "position": 1})
        user_rows = user_rows.assign(session_event_index=1, session_elapsed_sec=10)
        live_ads = pd.DataFrame(
            {"ad_id": ads.index[(ads.start_time <= ranking_time) & (ranking_time < ads.end_time)]}
        )
        live_ads["ts"] = ranking_time
        features.add_user_features(user_rows)
        features.add_ad_features(live_ads)
        pairs = features.events.groupby(["user_id", "ad_id"])[["displays", "clicks"]].sum()
    sample = user_rows.sample(min(RANKED_USERS, len(user_rows)), random_state=0)
    with timer("rank", scale=len(user_rows) / len(sample)):
        grid = sample.merge(live_ads.drop(columns="ts"), how="cross")
        pair_history = pairs.loc[pairs.index.isin(sample.user_id, 0)].add_prefix("pair_prior_")
        grid = grid.join(pair_history, on=["user_id", "ad_id"]).fillna(
            dict.fromkeys(pair_history, 0)
        )
        features.add_smoothed_ctr(grid, "pair")
        norms = (pd.DataFrame(predict_targets(models, grid[feature_names])) - low) / (high - low)
        scores = (norms @ pd.Series({"ctr": 0.4, "order": 0.4, "dwell": 0.2})).to_numpy()
        top_indices = np.argsort(-scores.reshape(len(sample), -1))[:, :TOP_K]
        pd.DataFrame(live_ads.ad_id.to_numpy()[top_indices], users[sample.user_id]).to_csv(
            output_directory / "top.csv"
        )
    print_report(timer, pairs=len(user_rows) * len(live_ads), **metrics)
