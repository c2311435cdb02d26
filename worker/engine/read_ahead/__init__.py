"""Templates rewrite the last reply, so the next turn would prefill it again. An idle worker does so first."""
