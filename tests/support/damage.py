"""Damage that is built to deceive a CRC-32C, with none of the product's code."""

from kit import flip

_POLYNOMIAL = 0x105EC76F1  # with its bits in the order of the bytes that it is run over


def xor(data, at, change):
    mixed = bytes(a ^ b for a, b in zip(data[at:], change, strict=False))
    return data[:at] + mixed + data[at + len(mixed) :]


def like_one_flip(data, payload, rng):
    """Damage a range so that its CRC is that of one flipped bit. To undo that bit is not enough."""
    unseen = (_POLYNOMIAL << rng.randrange(8)).to_bytes(5, "little")
    data = xor(data, rng.choice(payload[:-4]), unseen)
    return flip(data, rng.choice(payload), rng.randrange(8))
