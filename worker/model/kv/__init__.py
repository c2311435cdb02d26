"""The KV cache and recurrent state of running rows, and their copies for the prefix cache."""
