"""Captions to vectors: by TF-IDF, by sentence-transformers, or by Spark NLP."""
