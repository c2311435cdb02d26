"""The worker of a model that turns speech into text. It needs the `audio` extra."""
