"""Seeded generators and mutators for the property tests of parsers. Each draws only from `random`."""

HAZARDS = [*"\"'\\{}[](),:=<>/ \n\t-._0é🤔", "\\u", "\\ud83d", "\\x", "1e999", "null", "True", "\r\n", "```"]


def text(random, atoms=HAZARDS, most=6) -> str:
    return "".join(random.choice([*atoms, "a", "b"]) for _ in range(random.randrange(most + 1)))


def value(random, atoms=HAZARDS, depth=2):
    """Any JSON value."""
    kind = random.randrange(4 if depth else 2)
    if kind == 0:
        return text(random, atoms)
    if kind == 1:
        return random.choice([None, True, False, 0, 1, -1, 1.5, -2.5e-7, 2**31, 2**63, 2**70, 1e300])
    items = [value(random, atoms, depth - 1) for _ in range(random.randrange(3))]
    return items if kind == 2 else {random.choice(["a", "b", "type", "name"]): item for item in items}


def mutated(random, original, atoms=HAZARDS, most=3):
    """A string or bytes, with a few spans deleted, repeated, replaced or cut off."""
    for _ in range(random.randrange(most + 1)):
        start = random.randrange(len(original) + 1)
        end = start + random.choice([0, 1, 1, 2, 5, 12, 30, len(original)])
        span = random.choice([original[:0], original[start:end] * 2, random.choice(atoms)])
        original = original[:start] + span + original[end:]
    return original


def reshaped(random, data, atoms=HAZARDS):
    """JSON data with one member, at any depth, dropped, replaced or copied over another."""
    if not data or not isinstance(data, dict | list) or not random.randrange(8):
        return value(random, atoms)
    data = data.copy()
    keys = list(data) if isinstance(data, dict) else range(len(data))
    key, action = random.choice(keys), random.randrange(8)
    if action == 0:
        del data[key]
    else:
        data[key] = data[random.choice(keys)] if action == 1 else reshaped(random, data[key], atoms)
    return data


def chunks(random, whole):
    """The whole, in the pieces that a stream might bring."""
    pieces, longest = [], random.choice([1, 3, 9])
    while whole:
        size = 1 + random.randrange(longest)
        pieces.append(whole[:size])
        whole = whole[size:]
    return pieces
