"""Guesses at a sequence's next tokens that need no network. One pass of the model then checks them."""
