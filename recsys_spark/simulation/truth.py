"""Ground-truth probabilities and latent traits, to evaluate a model on pairs never displayed."""

import numpy as np
import pyarrow as pa

from recsys_spark.simulation.world import World

MAX_GRID_PAIRS = 20_000_000


def compute_grid_mean(world: World) -> dict[str, float]:
    """Return the mean click probability over users x live ads, at position 1 at the log's end.

    Users are i.i.d., so on a large grid the first users are an unbiased sample.
    """
    ads = world.ads.get_live_indices(world.days - 1)
    users = np.arange(min(len(world.users.ids), max(1, MAX_GRID_PAIRS // len(ads))))
    blocks = np.array_split(users, min(len(users), 20))
    total = sum(
        world.compute_click_probability(part[:, None], ads, 1, world.end).sum() for part in blocks
    )
    pair_count = len(users) * len(ads)
    return {"grid_mean_p_click": total / pair_count, "grid_users": len(users), "grid_ads": len(ads)}


def get_hidden_traits(world: World) -> dict[str, pa.Table]:
    users, ads = world.users, world.ads
    user_traits = ("click_bias", "topic", "style", "buying")
    ad_traits = ("appeal", "topic", "style", "conversion")
    return {
        "users": pa.table(
            {"user_id": users.ids} | {name: getattr(users, name) for name in user_traits}
        ),
        "ads": pa.table({"ad_id": ads.ids} | {name: getattr(ads, name) for name in ad_traits}),
    }
