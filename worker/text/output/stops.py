"""Stop strings, matched across tokens, and the end of an indented block."""


class Stops:
    """Holds back text that may be the start of a stop string, and no more."""

    def __init__(self, strings: tuple[str, ...], min_indent: int = 0) -> None:
        self.active = True
        self._min_indent = min_indent
        self._indent: int | None = None  # of a new line that holds nothing else yet
        self._strings = [string for string in strings if string]
        self._firsts = {string[0] for string in self._strings}
        self._held = ""
        self.matched: str | None = None  # empty for a line with too little indentation

    def feed(self, text: str) -> str:
        """Returns the text that is now safe to send."""
        if not self.active:
            return text
        if self._min_indent and (end := self._dedent(text)) is not None:
            text = self._match(text[:end])
            self.matched = self.matched or ""
            return text
        return self._match(text)

    def _dedent(self, text: str) -> int | None:
        for at, character in enumerate(text):
            if character == "\n":
                self._indent = 0
            elif self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and character != "\r":
                if self._indent < self._min_indent:
                    return at
                self._indent = None
        return None

    def _match(self, text: str) -> str:
        if not self._held and self._firsts.isdisjoint(text):
            return text
        text, self._held = self._held + text, ""
        # The stop string that ends first wins, so the result does not depend on where tokens split the text.
        matches = [
            (at + len(string), at, string) for string in self._strings if (at := text.find(string)) >= 0
        ]
        if matches:
            _, at, self.matched = min(matches)
            return text[:at]
        for at, character in enumerate(text):
            if character in self._firsts and any(string.startswith(text[at:]) for string in self._strings):
                self._held = text[at:]
                return text[:at]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
