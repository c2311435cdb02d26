"""A request's images, from their bytes to spans of the prompt and tiles of pixels."""
