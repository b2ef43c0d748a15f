"""Adds the columns of the product table to the ads and to the order lines."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import (
    argsort_by_keys,
    encode_text_columns,
    factorize_sorted,
    get_columns,
    get_existing_columns,
    is_repeat,
    with_columns,
)
from recsys_spark.arrays.versions import has_versions, look_up_version
from recsys_spark.columns import MAX_TIMESTAMP
from recsys_spark.spark.blocks import Tables

MAX_BROADCAST_PRODUCTS = 200_000  # a larger table is joined to the orders in a shuffle
FEATURE_NAME_BY_FIELD = {"category": "product_category", "price": "product_price"}


def with_ad_products(ads: pa.Table, products: Tables) -> pa.Table:
    if not get_existing_columns(ads, "product_id"):
        return ads
    product_ids = ads["product_id"].unique()
    advertised = products.map(lambda rows: rows.filter(pc.is_in(rows["product_id"], product_ids)))
    if not has_versions(product_rows := advertised.to_table()):
        return _with_product_columns(ads, product_rows)
    if not has_versions(ads):
        ads = with_columns(ads, {"ts": np.full(len(ads), -MAX_TIMESTAMP)})
    # Each version of a product starts a version of its ads.
    product_changes = (
        ads.select(["ad_id", "product_id"])
        .group_by(["ad_id", "product_id"])
        .aggregate([])
        .join(product_rows.select(["product_id", "ts"]), "product_id", join_type="inner")
    )
    changes = pa.concat_tables(rows.select(["ad_id", "ts"]) for rows in (ads, product_changes))
    changes = changes.filter(~is_repeat(changes, ["ad_id", "ts"])).sort_by(
        [("ad_id", "ascending"), ("ts", "ascending")]
    )
    after_change = {"ts": pc.add(changes["ts"], 1)}
    versions = look_up_version(ads, with_columns(changes, after_change), "ad_id")
    versions = _with_product_columns(with_columns(versions, after_change), product_rows)
    return with_columns(versions, {"ts": changes["ts"]}).filter(versions["ad_id"].is_valid())


def with_order_products(orders: Tables, products: Tables) -> Tables:
    """The result has the blocks and the row order of `orders`."""
    if not get_existing_columns(orders.empty, "product_id"):
        return orders
    first_products = products.to_dataframe().limit(MAX_BROADCAST_PRODUCTS + 1).toArrow()
    if len(first_products) <= MAX_BROADCAST_PRODUCTS:
        first_products = encode_text_columns(first_products)
        return orders.map(lambda rows: _with_product_columns(rows, first_products))

    def restore_order(rows: pa.Table) -> pa.Table:
        order = argsort_by_keys(factorize_sorted(rows["user_id"])[1], rows["row"].to_numpy())
        return rows.drop_columns("row").take(order)

    indexed = orders.map(lambda rows: with_columns(rows, {"row": np.arange(len(rows))}))
    joined = (
        indexed.partition_by(["product_id"], orders.block_count)
        .zip(products.partition_by(["product_id"], orders.block_count))
        .map(lambda pair: _with_product_columns(*pair))
    )
    return joined.partition_by(["user_id"], orders.block_count).map(restore_order)


def _with_product_columns(rows: pa.Table, products: pa.Table) -> pa.Table:
    columns = get_columns(look_up_version(products, rows, "product_id").drop_columns("product_id"))
    return with_columns(
        rows, {FEATURE_NAME_BY_FIELD.get(name, name): column for name, column in columns.items()}
    )
