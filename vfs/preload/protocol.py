"""What goes between the preloaded reader and the daemon. `reader.h` has the same in C.

A reader first needs a *ticket* for its open file. A mount gives that through an ioctl, so only
those who have the file open can get one. An export has one ticket for all its shards, in a file.

The reader then connects to the ticket's address once for each request. The ticket's secret shows
the daemon who is asking, and its proof shows the reader who is answering.

`PLAN` gets up to `most` segments, with two descriptors: the *board* and the source file. The board
is shared memory, in which readers count their bytes, and the daemon counts its new stand-ins. A
third descriptor has the `RecordTable`, if the records are large or the `offset` is not 0, which is
how a reader says that it reads at random. That is `firsts`, and then `lengths` and `tags`.
`READ` gets up to `most` bytes of the view. If any are of an *exposed* stand-in (see
`recovery.delivery`), the reader gives them out only in order.

Another ioctl gives a ticket for one of the job's own files or folders. With that, `REAL_FILE` gets
the daemon's descriptor of it, for the calls that FUSE can't pass on.
"""

import struct
from typing import NamedTuple

TICKET = struct.Struct("48s16s16s")  # the address, the secret and the proof
# The ioctl, as _IOR(0xF5, 3, struct ticket). Any change to this protocol needs a new number.
GET_TICKET = 2 << 30 | TICKET.size << 16 | 0xF5 << 8 | 3
GET_REAL_FILE = GET_TICKET + 1
# An export's file has GET_TICKET, the ticket, and each shard's device and inode number in order.
EXPORT_VARIABLE = "TFRECORDFS_EXPORT_TICKET"

PLAN, READ, REAL_FILE = range(3)
SERVED, FAILED, UNANSWERED = range(3)
BYTES_READ, GENERATION = range(2)  # the words of the board

# A plan is four arrays: `starts`, `offsets` and `crcs` of `Extents`, and these for each segment.
CONTINUES = 1  # it is a later part of a large record
ASK_DAEMON = 2

REQUEST = struct.Struct("16s10Q")
REPLY = struct.Struct("16s6Q")  # the proof, and a `Reply`


class Request(NamedTuple):
    secret: bytes
    # In an export, these four name the open file. In a mount, the secret does.
    device: int
    inode: int
    process: int
    descriptor: int
    question: int
    version: int  # that of the first reply, or 0
    offset: int
    most: int
    had_start: int  # these two span all that this reader has loaded
    had_stop: int


class Reply(NamedTuple):
    outcome: int
    version: int = 0
    size: int = 0  # of the file
    generation: int = 0
    is_exposed: bool = False
    following: int = 0  # how many segments or bytes
