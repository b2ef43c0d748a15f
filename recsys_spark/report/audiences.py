"""The largest segments, and the ads that each clicks more often than expected."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import with_columns
from recsys_spark.spark.aggregation import count_by_key, find_most_frequent, sum_by_key
from recsys_spark.spark.blocks import Tables

MAX_SEGMENTS, ADS_PER_SEGMENT = 6, 3
OTHER_SEGMENTS = -1


def find_top_ads_by_segment(
    samples: Tables, captions: dict[str, str | None]
) -> list[dict[str, Any]]:
    """Return the click rate and top ads of each of the largest segments.

    A display counts for the user's segment at the time of the display. The driver collects one row
    per ad and reported segment.
    """
    rows = samples.select(["segment", "ad_id", "label_click"]).map(pc.drop_null)
    largest_segments = find_most_frequent(count_by_key(rows, "segment"), "segment", MAX_SEGMENTS)[
        "segment"
    ].to_numpy()

    def add_display_counts(block: pa.Table) -> pa.Table:
        segment_ids = block["segment"].to_numpy()
        segments = np.where(np.isin(segment_ids, largest_segments), segment_ids, OTHER_SEGMENTS)
        return with_columns(
            block, {"segment": segments, "displays": np.ones(len(segment_ids), np.int8)}
        )

    counts = sum_by_key(rows.map(add_display_counts), ["segment", "ad_id"]).toArrow().to_pandas()
    ad_totals = counts.groupby("ad_id")[["label_click", "displays"]].transform("sum")
    counts["unscaled_expected"] = counts.displays * ad_totals.label_click / ad_totals.displays
    summaries = []
    for segment in largest_segments:
        segment_counts = counts[counts.segment == segment]
        # Scale expected clicks by the CTR of the segment, so that a high-CTR segment does not
        # exceed the expectation for every ad.
        expected = (
            segment_counts.unscaled_expected
            * segment_counts.label_click.sum()
            / (segment_counts.unscaled_expected.sum() or 1)
        )
        segment_counts = segment_counts.assign(
            z_score=(segment_counts.label_click - expected) / np.sqrt(expected + 1),
            expected=expected,
        )
        top_ads = segment_counts[segment_counts.z_score > 0].sort_values(
            ["z_score", "ad_id"], ascending=[False, True]
        )
        ads = [
            {
                "text": captions.get(ad.ad_id) or ad.ad_id,
                "clicks": ad.label_click,
                "expected": ad.expected,
            }
            for ad in top_ads[:ADS_PER_SEGMENT].itertuples()
        ]
        displays = segment_counts.displays.sum()
        click_rate = segment_counts.label_click.sum() / displays
        summaries.append({"segment": segment, "displays": displays, "rate": click_rate, "ads": ads})
    return summaries
