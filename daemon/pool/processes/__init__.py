"""Worker processes: starting one, talking to it, and noticing that it hangs. Nodes use these too."""
