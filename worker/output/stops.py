"""Stop strings, matched across tokens."""


class Stops:
    """Holds back text that may be the start of a stop string, and no more."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self._strings = [string for string in strings if string]
        self._firsts = {string[0] for string in self._strings}
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        """Returns the text that is now safe to send."""
        if not self._held and self._firsts.isdisjoint(text):
            return text
        text, self._held = self._held + text, ""
        # The one that ends first wins, so the result does not depend on where tokens split the text.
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
