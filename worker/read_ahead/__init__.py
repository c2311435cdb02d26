"""Templates rewrite the last reply, so the next turn would read it again. An idle worker does so first."""
