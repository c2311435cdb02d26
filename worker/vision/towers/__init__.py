"""The vision towers: each turns a picture's tiles into one embedding per image token."""
