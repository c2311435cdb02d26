"""DeepSeek-R1 and its distillations. Their templates replay calls, but offer no tools."""

import json
from typing import Any

from .base import Format


class DeepSeekFormat(Format):
    def adapt_message(self, message: dict[str, Any]) -> dict[str, Any]:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            message["content"] = message["content"] or None
        return message
