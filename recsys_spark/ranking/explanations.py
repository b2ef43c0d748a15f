"""Feature attribution of an ad's score, relative to the average ad for the same user."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import as_batch, look_up, to_nullable_array, with_columns
from recsys_spark.arrays.types import Floats
from recsys_spark.definitions.descriptions import describe_families
from recsys_spark.definitions.features import group_pair_features
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.models.pairs import PairKey
from recsys_spark.ranking.objectives import Objectives

BACKGROUND_AD_COUNT = 200


def explain_scores(
    model: LightGbmModel,
    objectives: Objectives,
    objective: str,
    user: pa.Table,
    ads: pa.Table,
    ad_ids: list[str],
) -> list[dict[str, object]]:
    """Return records of `ad_id`, `feature`, `value`, `contribution` and `description`.

    Each ad's records are sorted by descending absolute contribution. Its contributions sum to its
    score minus the score of the mean margins and ad columns over the live ads.
    """
    import lightgbm

    background_ads = ads.take(
        np.unique(np.linspace(0, len(ads) - 1, BACKGROUND_AD_COUNT).astype(int))
    )
    explained_ads = look_up(ads, pa.table({"ad_id": ad_ids}), ["ad_id"])
    rows = _build_input_rows(model, user, pa.concat_tables([explained_ads, background_ads]))
    matrix, margin_contributions, base_margins = model.spec.encoder.encode(rows), {}, {}
    for name in objectives.get_targets(objective):
        shap_values = np.asarray(
            lightgbm.Booster(model_str=model.trees[name]).predict(matrix, pred_contrib=True)
        )
        background_mean = shap_values[len(ad_ids) :].mean(axis=0)
        margin_contributions[name], base_margins[name] = (
            (shap_values[: len(ad_ids)] - background_mean)[:, :-1],
            np.full(len(ad_ids), background_mean.sum()),
        )

    ad_inputs = objectives.read_ad_inputs(objective, explained_ads)
    background_inputs = objectives.read_ad_inputs(objective, background_ads)
    heads = model.spec.heads
    base_values = {
        ("target", name): heads[name].calibration(base_margins[name]) for name in base_margins
    }
    base_values |= {
        ("ad", name): values.mean(keepdims=True) for name, values in background_inputs.items()
    }
    margin_changes = {name: values.sum(axis=1) for name, values in margin_contributions.items()}
    ad_values = {
        ("target", name): heads[name].calibration(base_margins[name] + change)
        for name, change in margin_changes.items()
    } | {("ad", name): values for name, values in ad_inputs.items()}

    def compute_score(values: Mapping[tuple[str, str], Floats]) -> Floats:
        predicted, inputs = (
            {name: value for (kind, name), value in values.items() if kind == selected_kind}
            for selected_kind in ("target", "ad")
        )
        return np.asarray(objectives.score_inputs(objective, predicted, inputs))

    # An input's effect is its mean over two opposite orders of changing the inputs. That is its
    # Shapley value if no term multiplies more than two inputs.
    effects = dict.fromkeys(ad_values, np.zeros(len(ad_ids)))
    for keys in (list(ad_values), list(reversed(ad_values))):
        inputs = dict(base_values)
        for key in keys:
            previous_score, inputs[key] = compute_score(inputs), ad_values[key]
            effects[key] = effects[key] + (compute_score(inputs) - previous_score) / 2
    contributions = np.zeros((len(ad_ids), matrix.shape[1]))
    for name, change in margin_changes.items():
        scale = effects["target", name] / np.where(change, change, 1)
        contributions += margin_contributions[name] * scale[:, None]

    families = np.array([feature.family for feature in model.spec.encoder.features])
    descriptions = describe_families(model.features)
    records = []
    for index, row in enumerate(rows[: len(ad_ids)].to_pylist()):
        by_family = {
            name: float(contributions[index, families == name].sum())
            for name in dict.fromkeys(families.tolist())
        }
        for name, values in ad_inputs.items():
            by_family[name] = by_family.get(name, 0) + float(effects["ad", name][index])
            row[name] = float(values[index])
        records += [
            {
                "ad_id": ad_ids[index],
                "feature": name,
                "value": row.get(name),
                "contribution": by_family[name],
                "description": descriptions.get(name, f"The ad's {name}"),
            }
            for name in sorted(by_family, key=lambda name: -abs(by_family[name]))
            if abs(by_family[name]) > 1e-12
        ]
    return records


def _build_input_rows(model: LightGbmModel, user: pa.Table, ads: pa.Table) -> pa.Table:
    rows, columns = np.zeros(len(ads), int), dict[str, pa.Array]()
    for name, features in group_pair_features(model.features).items():
        key = PairKey(name, ads)
        entries, entry_indices = key.read_entries(as_batch(user)), np.full(key.code_count, -1)
        entry_indices[entries.codes] = np.arange(len(entries.codes))
        has_history = (entry_indices := entry_indices[key.ad_codes]) >= 0
        pairs = entries.features.take(to_nullable_array(has_history, entry_indices))
        columns |= {f.name: pc.if_else(has_history, pairs[f.name], ads[f.name]) for f in features}
    columns |= {f.name: user[f.name].take(rows) for f in model.features if f.side == "user"}
    return with_columns(ads, columns)
