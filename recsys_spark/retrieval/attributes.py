"""Converts a table of attributes to a bag of tokens per row."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack
from sklearn.feature_extraction.text import CountVectorizer

QUANTILE_BINS = 10
# A column of integers with at most this many distinct values is treated as categorical.
MAX_CATEGORY_CODES = 50
MAX_TOKENS_PER_COLUMN = 2000


def tokenize_attributes(table: pd.DataFrame) -> csr_array | None:
    """Tokenize numbers by decile and text by word, so that "Drama|War" gives two tokens.

    A token that occurs in only one row is dropped, because it adds no information to the row's id.
    """
    parts = []
    for _, column in sorted(table.items(), key=lambda item: item[0]):
        if column.dtype.kind == "f" and (
            column.nunique() > MAX_CATEGORY_CODES or (column % 1 > 0).any()
        ):
            column = np.ceil(column.rank(pct=True) * QUANTILE_BINS)
        vectorizer = CountVectorizer(
            token_pattern=r"-?[\w.]+", binary=True, max_features=MAX_TOKENS_PER_COLUMN
        )
        texts = column.astype("string").fillna("")
        if texts.str.contains(r"\w").any():
            counts = csr_array(vectorizer.fit_transform(texts), dtype=np.float32)
            parts.append(counts[:, counts.sum(axis=0) > 1])
    if not any(part.nnz for part in parts):
        return None
    tokens = csr_array(hstack(parts))
    # L2-normalise the rows, so that the norm of a row's summed embeddings does not depend on its
    # token count.
    tokens.data /= np.sqrt(np.diff(tokens.indptr)).repeat(np.diff(tokens.indptr))
    return tokens
