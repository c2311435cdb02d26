"""Embeddings and reranking: texts become rows, rows share passes, and each row gives one vector or score."""
