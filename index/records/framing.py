"""The TFRecord frame: length (u64 LE), its masked CRC-32C, the payload, its masked CRC-32C."""

from .loops import crc32c

Bytes = bytes | bytearray | memoryview

HEADER = 12
FOOTER = 4
OVERHEAD = HEADER + FOOTER
MAX_LENGTH = (1 << 32) - 1

_MASK = 0xA282EAD8
_U32 = 0xFFFFFFFF
# A step of the CRC shifts a byte out of its register, and adds that byte's effect. Each effect has
# its own top byte, which therefore tells how to undo the step.
_EFFECTS = [crc32c(bytes([byte]), _U32) ^ _U32 for byte in range(256)]
_BYTE_UNDONE = {effect >> 24: (effect << 8 & _U32) | byte for byte, effect in enumerate(_EFFECTS)}


def masked(crc: int) -> bytes:
    """A CRC-32C as a frame stores it."""
    return ((((crc >> 15) | (crc << 17)) + _MASK) & _U32).to_bytes(4, "little")


def header(length: int) -> bytes:
    field = length.to_bytes(8, "little")
    return field + masked(crc32c(field))


def frame(payload: bytes) -> bytes:
    return header(len(payload)) + payload + masked(crc32c(payload))


def claimed_length(data: Bytes) -> int | None:
    """The payload length, if `data` starts with a valid header."""
    if len(data) < HEADER or masked(crc32c(data[:8])) != data[8:HEADER]:
        return None
    return int.from_bytes(data[:8], "little")


def surviving_lengths(damaged: Bytes) -> tuple[int, int]:
    """What a bad header said if only its CRC was hit, and if only its length was."""
    # Only one 32-bit length has a given CRC. Running the CRC's register backwards finds it.
    register = _unmasked(damaged[8:HEADER]) ^ _U32
    for _ in range(8):
        register = (register << 8 & _U32) ^ _BYTE_UNDONE[register >> 24]
    return int.from_bytes(damaged[:4], "little"), register ^ _U32


def bursts(crc: int, footer: bytes, length: int) -> list[int]:
    """Where a change of one byte, or else of two, would give a payload with this CRC this footer.

    Each place counts back from the payload's end. It is only a hint: larger damage often fits one.
    """
    register, found = crc ^ _unmasked(footer), []
    for before_end in range(1, length + 1):
        register = (register << 8 & _U32) ^ _BYTE_UNDONE[register >> 24]
        if register >> 16 == 0 and register & 0xFF:
            found.append((register > 0xFF, before_end))
    return [before_end for _, before_end in sorted(found)]


def _unmasked(field: Bytes) -> int:
    rotated = (int.from_bytes(field, "little") - _MASK) & _U32
    return (rotated << 15 | rotated >> 17) & _U32
