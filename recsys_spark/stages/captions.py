from pyspark.sql import functions as F

from recsys_spark.artifacts.directory import mark_origin
from recsys_spark.errors import UserError
from recsys_spark.ingest.schema import ADS
from recsys_spark.progress import log_step
from recsys_spark.steps.caption_vectors import embed_ads, write_captions
from recsys_spark.steps.inputs.input_files import read_captions
from recsys_spark.steps.inputs.log import ingest_ads
from recsys_spark.steps.run import Run


def publish_captions(run: Run, captions_path: str | None, data_dir: str) -> None:
    ads = read_captions(run, captions_path) if captions_path else ingest_ads(run, data_dir)
    if ads is None or "caption" not in ads.columns:
        raise UserError(f"{data_dir} has no {ADS.name} table with captions. Pass --captions FILE.")
    with log_step("caption vectors"), run.artifacts.stage_outputs("captions") as staged:
        write_captions(embed_ads(run, ads.withColumn("fits", F.lit(True)))[0], staged)
        mark_origin(staged / "captions", "file" if captions_path else "log")
