from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F


def compute_click_rates(samples: DataFrame, smoothing: float) -> DataFrame:
    """Return the smoothed click rate `p` of segment `i` on ad `j`, over the training rows.

    `samples` must have a `segment` column. The prior is the segment's rate times the ad's lift.
    Otherwise the many pairs with few displays would get nearly the same rate for every ad.
    """
    counts = (
        samples.where("split = 'train' AND learn_ctr")
        .groupBy(F.col("segment").alias("i"), F.col("ad_id").alias("j"))
        .agg(F.count("*").alias("displays"), F.sum("label_click").alias("clicks"))
    )
    overall = counts.agg((F.sum("clicks") / F.sum("displays")).alias("overall"))

    def compute_marginal_rate(key: str) -> Column:
        clicks, displays = (
            F.sum(name).over(Window.partitionBy(key)) for name in ("clicks", "displays")
        )
        return (clicks + smoothing * F.col("overall")) / (displays + smoothing)

    prior = F.least(
        F.coalesce(
            F.try_divide(compute_marginal_rate("i") * compute_marginal_rate("j"), F.col("overall")),
            F.lit(0.0),
        ),
        F.lit(1.0),
    )
    rate = (F.col("clicks") + smoothing * prior) / (F.col("displays") + smoothing)
    return counts.crossJoin(F.broadcast(overall)).select("i", "j", rate.alias("p"))
