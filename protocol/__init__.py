"""What the daemon and a worker say to each other. Imports neither of them."""
