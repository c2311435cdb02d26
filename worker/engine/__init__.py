"""Generation, from token ids to token ids: a scheduler plans each step, and a runner carries it out."""
