"""From a file's bytes to the text and images that a model is given. This runs in a child process."""
