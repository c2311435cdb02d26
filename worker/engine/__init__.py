"""Continuous batching: which rows run when, in what memory."""
