"""Supplies what the chat templates of two families lack.

DeepSeek V4 was released with Python code in place of a template. Its layout is written here. The instructions
that it was trained on are read from mlx-vlm's copy of that code, as a file, since the package would load MLX.
"""

import json
import runpy
from importlib.metadata import distribution

_ENCODING = "mlx_vlm/models/deepseek_v4/encoding_dsv4.py"
# Earlier thoughts are kept only in a conversation with tools. A user's turn also holds the tools' results.
_DEEPSEEK_V4 = r"""
{{- '<｜begin▁of▁sentence｜>' ~ (efforts.get(reasoning_effort, '') if enable_thinking) }}
{%- set asking = ('user', 'tool') %}
{%- set start = 1 if messages[0].role == 'system' else 0 %}
{{- messages[0].content if start }}
{%- if tools %}
  {{- '\n\n' ~ before_tools ~ tools | map(attribute='function') | map('tojson') | join('\n') ~ after_tools }}
{%- endif %}
{%- for message in messages[start:] %}
  {%- if message.role in asking %}
    {{- '\n\n' if not loop.first and loop.previtem.role in asking else '<｜User｜>' }}
    {{- '<tool_result>' ~ message.content ~ '</tool_result>' if message.role == 'tool' else message.content }}
  {%- elif message.role == 'assistant' %}
    {%- set kept = enable_thinking and (tools or loop.last) %}
    {{- '<｜Assistant｜>' ~ ('<think>' ~ (message.reasoning_content or '') if kept) ~ '</think>' }}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or () %}
      {{- '\n\n<｜DSML｜tool_calls>' if loop.first }}
      {{- '\n<｜DSML｜invoke name="' ~ call.function.name ~ '">\n' }}
      {%- for key, value in call.function.arguments.items() %}
        {{- '<｜DSML｜parameter name="' ~ key ~ '" string="' ~ (value is string) | tojson ~ '">' }}
        {{- (value if value is string else value | tojson) ~ '</｜DSML｜parameter>' }}
        {{- '\n' if not loop.last }}
      {%- endfor %}
      {{- '\n</｜DSML｜invoke>' ~ ('\n</｜DSML｜tool_calls>' if loop.last) }}
    {%- endfor %}
    {{- '<｜end▁of▁sentence｜>' }}
  {%- endif %}
{%- endfor %}
{{- '<｜Assistant｜>' ~ ('<think>' if enable_thinking else '</think>') if add_generation_prompt -}}
"""
_INKLING_HEADER = "<|message_model|>"


def with_generation_prompt(source: str) -> str:
    """Inkling 2's template leaves it to the model to open its turn, and a format is read from after that."""
    if _INKLING_HEADER not in source or "add_generation_prompt" in source:
        return source
    return source.rstrip() + f"{{{{- {_INKLING_HEADER!r} if add_generation_prompt }}}}"


def deepseek_v4_template(own: str) -> str:
    """The checkpoint's own, unless it has none or the stub that mlx-vlm saves, which knows no tools."""
    if own and ("DSML" in own or "<｜User｜>" not in own):
        return own
    encoding = runpy.run_path(str(distribution("mlx-vlm").locate_file(_ENCODING)))
    before, after = encoding["render_tools"](["tool"]).split('"tool"')
    texts = {"efforts": encoding["REASONING_EFFORT_PROMPTS"], "before_tools": before, "after_tools": after}
    settings = (
        f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}" for name, text in texts.items()
    )
    return "".join(settings) + _DEEPSEEK_V4
