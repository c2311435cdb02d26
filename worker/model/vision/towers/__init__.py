"""The vision towers: each turns an image's tiles into one embedding per image token."""
