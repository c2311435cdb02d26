"""`config.toml`: its keys, how it is read, and what a profile does to a request."""
