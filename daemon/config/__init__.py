"""What the owner asked for: `config.toml`, the command line, and the models that they offer."""
