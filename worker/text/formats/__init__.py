"""How a model writes thoughts, answers and tool calls.

`derive` reads a `Format` from what the chat template renders. The parser, the grammar, the forced close
and the writer of earlier calls all come from that one description.
"""
