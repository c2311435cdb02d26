"""N-gram lookup: guess that the reply goes on as the same words did where they appeared before.

The places after each occurrence of the last token are the candidates, and the best of them is copied. A
logistic model gives the chance that each copied token is right, and learns from all of them, run or not.

What is learnt about particular tokens would reveal a client's text, through timing and the counts of drafts.
So it passes only to a sequence whose prompt holds all the text that it was learnt from.
"""

import math
from array import array
from operator import mul
from typing import NamedTuple

import numpy as np

# The constants were chosen by replaying recorded coding agents: see docs/architecture/scheduling.md.
_LONGEST = 32  # tokens of a match that count
_BACK = np.arange(-1, -_LONGEST - 2, -1)
_SHORTLIST = 256  # places that are weighed, which bounds a search's time where a token is common
_CANDIDATES = 8
_LENGTH_POWER = 4  # a candidate's weight is its match's length to this power, over the root of its distance
_NEAREST = 100  # tokens added to every distance, so that the last few do not outweigh all others
# After an edit, a copy goes on near where it broke. So when a match this long breaks, the places just past
# the break weigh more for some tokens. They reach as far as the reply has gone since, and a little further.
_LONG_MATCH, _RESUME_WEIGHT, _RESUME_TOKENS, _RESUME_REACH = 6, 30, 24, 12

FIRST_WEIGHTS = (-0.5, 1.0, 3.3, 0.8, 0.5, 0.2)  # of the features in `NgramLookup._guess`
_SLOTS = 8192  # in the hashed table of what is learnt by token. A collision only blurs a chance
# Learning rates: of the model's weights, of an offset for the conversation, and of the table.
_SHARED_RATE, _OFFSET_RATE, _TOKEN_RATE = 0.001, 0.06, 0.25


class _Candidate(NamedTuple):
    weight: float
    place: int  # in the text, of the token that it expects next
    length: int  # of its match


class Guess(NamedTuple):
    token: int
    rate: float  # the chance that it is right, if those before it are
    features: tuple[float, ...]
    slots: tuple[int, ...]
    place: int
    length: int


class NgramLookup:
    def __init__(self, tokens: "array[int]", unnumbered: "array[int]", weights: list[float]) -> None:
        """`tokens` grows as the reply does. `weights` is shared by all of a model's sequences."""
        self._tokens, self._weights = tokens, weights
        # The zeros let every match be compared to its full length. The prompt comes last, before its reply.
        self._text = array("I", [0] * (_LONGEST + 1)) + unnumbered + tokens
        self._start, self._seen = len(self._text) - len(tokens), len(tokens)
        self._offset, self.by_token = 0.0, array("f", [0]) * _SLOTS
        self._guesses: list[Guess] = []  # of the last search
        self._break, self._broke_at = 0, -_RESUME_TOKENS  # a place in the text, and a length of the sequence

    def continues(self, earlier: "NgramLookup") -> bool:
        """Whether this sequence starts with all that the other learnt from, so may have its `by_token`."""
        return self._tokens[: earlier._seen] == earlier._tokens[: earlier._seen]

    def search(self, depth: int, least_chance: float) -> list[Guess]:
        """Learn from the new tokens, and guess up to `depth` more, until they fall under `least_chance`."""
        new = self._tokens[self._seen :]
        for position, (guess, token) in enumerate(zip(self._guesses, new, strict=False), self._seen):
            self._learn(guess, right=guess.token == token)
            if guess.token != token:
                if guess.length >= _LONG_MATCH:
                    self._break, self._broke_at = guess.place, position
                break
        self._text += new
        self._seen += len(new)
        self._guesses = self._guess(depth, least_chance)
        return self._guesses

    def _learn(self, guess: Guess, right: bool) -> None:
        error = right - guess.rate
        self._offset += _OFFSET_RATE * error
        for index, feature in enumerate(guess.features):
            self._weights[index] += _SHARED_RATE * error * feature
        for slot in guess.slots:
            self.by_token[slot] += _TOKEN_RATE * error

    def _candidates(self, resumed: range) -> list[_Candidate]:
        """The best first."""
        text = np.frombuffer(self._text, np.uint32)
        if not len(places := _shortlist(text)):
            return []
        # The unnumbered lines lie before the prompt, and are in the order of their messages.
        nearness = (np.where(places < self._start, self._start, len(text)) + _NEAREST - places) ** -0.5
        if resumed:
            nearness[(places >= resumed.start) & (places < resumed.stop)] *= _RESUME_WEIGHT
        matches = text[places[:, None] + _BACK] == text[_BACK]
        matches[:, -1] = False
        lengths = matches.argmin(axis=1)
        weights = nearness * lengths**_LENGTH_POWER
        best = weights.argsort()[: -_CANDIDATES - 1 : -1]
        return list(map(_Candidate, weights[best].tolist(), places[best].tolist(), lengths[best].tolist()))

    def _guess(self, depth: int, least_chance: float) -> list[Guess]:
        text, end, since = self._text, len(self._text), self._seen - self._broke_at
        resumed = range(self._break, self._break + since + _RESUME_REACH if since < _RESUME_TOKENS else 0)
        if not (candidates := self._candidates(resumed)):
            return []
        guesses: list[Guess] = []
        (_, place, length), chance = candidates[0], 1.0
        total = sum([each.weight for each in candidates])
        for step in range(depth):
            previous, token = text[-1], text[place + step]
            candidates = [each for each in candidates if text[each.place + step] == token]
            agreeing = sum([each.weight for each in candidates])
            # The features are centred on their usual values, so that learning one hardly moves the others.
            match, share, votes = math.log(length + step) - 1.5, agreeing / total - 0.7, len(candidates)
            features = 1.0, match, share, math.log(votes), float(place in resumed), match**2 / 2
            slots = 2 * previous % _SLOTS, (2 * token + 1) % _SLOTS, hash((previous, token)) % _SLOTS
            score = sum(map(mul, self._weights, features)) + sum([self.by_token[slot] for slot in slots])
            rate = (1 + math.tanh((score + self._offset) / 2)) / 2  # the logistic function, with no overflow
            guesses.append(Guess(token, rate, features, slots, place + step, length + step))
            text.append(token)  # for now, as a candidate near the end goes on into the guess: it is a loop
            if (chance := chance * rate) < least_chance:
                break
            total = agreeing
        del text[end:]
        return guesses


def _shortlist(text: np.ndarray) -> np.ndarray:
    """The places after the last token. Of too many, it keeps the longer matches, and then the nearest."""
    hits = text[_LONGEST:-1] == text[-1]
    for back in range(2, _LONGEST + 1):
        if np.count_nonzero(hits) <= _SHORTLIST:
            break
        if not (further := hits & (text[_LONGEST + 1 - back : -back] == text[-back])).any():
            break
        hits = further
    return hits.nonzero()[0][-_SHORTLIST:] + (_LONGEST + 1)
