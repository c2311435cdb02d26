"""From an image's pixels to its tokens' embeddings, and what a pass over those tokens needs."""
