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
    rotated = (int.from_bytes(damaged[8:HEADER], "little") - _MASK) & _U32
    register = ~(rotated << 15 | rotated >> 17) & _U32
    for _ in range(8):
        register = (register << 8 & _U32) ^ _BYTE_UNDONE[register >> 24]
    return int.from_bytes(damaged[:4], "little"), register ^ _U32
