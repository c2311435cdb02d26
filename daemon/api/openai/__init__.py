"""OpenAI's chat completions, text completions and model list."""
