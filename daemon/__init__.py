"""The gateway, the pool of workers and the command line. Imports neither MLX nor a tokenizer."""
