"""The memory budget: how much each model needs, and who is lent how much. Nodes use this too."""
