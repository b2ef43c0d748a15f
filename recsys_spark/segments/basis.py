"""The fitted parameters of the segment and caption features. Each model stores its own copy."""

import hashlib

import numpy as np
from pydantic import BaseModel, Field

from recsys_spark.config import CaptionSettings
from recsys_spark.spark.vectors import Projection


class AdBasis(BaseModel, validate_by_name=True, serialize_by_alias=True):
    settings: CaptionSettings
    # Spark NLP tokenizes differently from sentence-transformers. It made the vectors of every
    # stored basis that has no `backend`, including those with the embedder "transformer".
    backend: str = "spark_nlp"
    ngram_weights: list[float] | None = None
    captions: Projection | None = None
    content: Projection | None = Field(
        default=None, validation_alias="tastes", serialization_alias="tastes"
    )

    @classmethod
    def from_settings(cls, settings: CaptionSettings) -> AdBasis:
        """Return a basis in which nothing is fitted yet."""
        backends = {"tfidf": "spark", "transformer": "sentence_transformers"}
        return cls(settings=settings, backend=backends.get(settings.embedder, settings.embedder))


class Basis(BaseModel):
    ads: AdBasis
    centres: list[list[float]]
    known_from: int  # the basis is fitted only on events before this timestamp

    @property
    def digest(self) -> str:
        parts = [
            self.centres,
            *(part.axes for part in (self.ads.captions, self.ads.content) if part),
        ]
        rounded = (np.round(part, 4) + 0.0 for part in parts)
        return hashlib.sha256(b"".join(part.tobytes() for part in rounded)).hexdigest()
