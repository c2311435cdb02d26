"""Text that is read or written with no encoding gets the locale's, which may be ASCII.

Ruff's rule for this sees a `Path` only where it is constructed on the spot, so it misses most calls.
"""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent
# For each function, how many positional arguments it takes to reach the encoding.
TEXT_METHODS = {"read_text": 1, "write_text": 2}
BINARY_BY_DEFAULT = ("TemporaryFile", "NamedTemporaryFile")


def uses_the_locale(call: ast.Call) -> bool:
    keywords = {keyword.arg for keyword in call.keywords}
    is_method, name = isinstance(call.func, ast.Attribute), ast.unparse(call.func)
    if "encoding" in keywords or name in ("av.open", "os.open", "Image.open"):
        return False
    name = name.rpartition(".")[2]
    if is_method and name in TEXT_METHODS:
        return len(call.args) < TEXT_METHODS[name]
    if name in ("open", "fdopen", *BINARY_BY_DEFAULT):
        literals = [each.value for each in call.args if isinstance(each, ast.Constant)]
        if modes := [each for each in literals if isinstance(each, str) and set(each) <= set("rwxabt+")]:
            return "b" not in modes[0]
        return name not in BINARY_BY_DEFAULT and not (is_method and call.args)  # caches have an `open` too
    return name in ("run", "Popen", "check_output") and bool(keywords & {"text", "errors"})


def offenders(source: str) -> list[int]:
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return sorted(call.lineno for call in calls if uses_the_locale(call))


def test_no_text_is_read_or_written_in_the_locales_encoding():
    samples = ["p.read_text()", "p.write_text(s)", "p.open()", "open(p, 'w')", "subprocess.run(c, text=True)"]
    assert offenders("\n".join([*samples, "p.open('rb')", "p.read_text('utf-8')"])) == [1, 2, 3, 4, 5]
    files = [file for package in ("daemon", "protocol", "worker") for file in (ROOT / package).rglob("*.py")]
    found = [f"{file}:{line}" for file in files for line in offenders(file.read_text("utf-8"))]
    assert files and not found
