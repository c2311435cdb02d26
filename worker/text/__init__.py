"""From a request's text and images to token ids, and from ids to a reply. Nothing here imports MLX."""
