"""What the daemon and a worker say to each other, and must agree on. Imports neither of them."""
