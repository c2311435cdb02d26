"""Images: from a request's bytes to a span of the prompt, and from pixels to that span's embeddings."""
