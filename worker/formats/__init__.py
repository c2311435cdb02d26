"""The ways models write thoughts and tool calls. A format is told from the template, never from a name."""

from .base import Format
from .deepseek import DeepSeekFormat
from .gemma import GEMMA_4
from .harmony import HARMONY
from .json_calls import LlamaCalls, QwenJsonCalls
from .mistral import mistral_format
from .reader import ThoughtTags
from .xml_calls import GlmCalls, QwenXmlCalls

__all__ = ["PLAIN", "Format", "detect"]

PLAIN = Format("plain")


def detect(template: str) -> Format:
    think = ThoughtTags("<think>", "</think>") if "</think>" in template or "<think>" in template else None
    if "<|channel|>" in template:
        return HARMONY
    if "<|turn>" in template:
        return GEMMA_4
    if "<arg_key>" in template:
        calls = GlmCalls(newline="\n" if "</arg_key>\n" in template or "</arg_key>\\n" in template else "")
        return Format("glm", think, calls, ends=("<|user|>", "<|observation|>"))
    if "<｜Assistant｜>" in template:
        return DeepSeekFormat("deepseek", think)
    if "[TOOL_CALLS]" in template:
        return mistral_format(template)
    if "<function=" in template and "<parameter=" in template:
        return Format("qwen-xml", think, QwenXmlCalls())
    if "<tool_call>" in template:
        return Format("qwen-json", think, QwenJsonCalls())
    if "<|start_header_id|>" in template:
        return Format("llama", think, LlamaCalls())
    return Format("plain", think)
