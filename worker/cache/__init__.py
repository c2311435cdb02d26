"""What the model remembers of the tokens it has read: for running rows, and for later requests."""
