"""Damage that is built to deceive a CRC-32C, with none of the product's code."""

from crc32c import crc32c
from kit import flip, masked

_POLYNOMIAL = 0x105EC76F1  # with its bits in the order of the bytes that it is run over


def xor(data, at, change):
    mixed = bytes(a ^ b for a, b in zip(data[at:], change, strict=False))
    return data[:at] + mixed + data[at + len(mixed) :]


def like_one_flip(data, payload, rng):
    """Damage a range so that its CRC is that of one flipped bit. To undo that bit is not enough."""
    unseen = (_POLYNOMIAL << rng.randrange(8)).to_bytes(5, "little")
    data = xor(data, rng.choice(payload[:-4]), unseen)
    return flip(data, rng.choice(payload), rng.randrange(8))


def like_a_flipped_footer(payload):
    """Another payload, whose footer would differ in one bit."""
    wanted = (int.from_bytes(masked(payload), "little") ^ 1) - 0xA282EAD8 & 0xFFFFFFFF
    change = (wanted << 15 | wanted >> 17) & 0xFFFFFFFF ^ crc32c(payload)
    for _ in range(32):  # run the CRC's register back over the last four bytes
        change = change << 1 ^ _POLYNOMIAL * (change >> 31)
    return xor(payload, len(payload) - 4, change.to_bytes(4, "little"))
