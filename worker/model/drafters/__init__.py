"""Drafters that run a network. `drafter.py` has their interface, and `kinds.py` loads any of them."""
