"""Guesses at the next tokens, which one pass of the model then checks."""
