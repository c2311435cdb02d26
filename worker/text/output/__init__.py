"""From token ids to reasoning, content and tool calls."""
