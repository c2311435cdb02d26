"""Attention: its exact forms, and the choice among them. Models reach it through `hooks/attention.py`."""
