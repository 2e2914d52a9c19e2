/* The preloaded reader. It reads healthy segments from the source in the job's own process, and
 * checks each before any of it is returned. It decides nothing: whatever it doubts, it asks the
 * daemon for. docs/architecture.md describes the route.
 *
 *     hooks.c        the functions of libc that it takes over, to read shards
 *     own_files.c    those that it takes over for the job's own files
 *     programs.c     those that start a program, which may be unable to load it
 *     descriptors.c  which descriptors are shards, and the slots that hold their state
 *     file.c         reading one shard
 *     daemon.c       finding the daemon, and asking it
 *     plan.c         taking in a read plan
 *     records.c      checking segments, and single records
 *
 * It is a guest in that process. So it never waits for a lock, allocates with malloc, starts a
 * thread or prints, and it makes its own system calls directly. That is what makes it safe in a
 * signal handler, after a fork, and beside other preloaded libraries.
 *
 * It is linked against no C library, so that it asks for no version of one. It may use only what
 * musl and every glibc have, or else it must declare the function weak.
 */
#pragma once
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE   /* which would define some hooks inline, and call what only glibc has */
#undef _FILE_OFFSET_BITS /* which would rename some */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/types.h>
#include <sys/uio.h>

_Static_assert(sizeof(long) == 8, "the system calls here are those of 64-bit Linux");

#define HOOK __attribute__((visibility("default")))

/* What a hooked function would be without us: another preloaded library's, or libc's. Each file of
 * hooks keeps those in its own `next`, and looks them all up at the start, because dlsym is not safe
 * in a signal handler or after a fork. */
#define NEXT(name) ((__typeof__(&name))(next.name ? next.name : (next.name = dlsym(RTLD_NEXT, #name))))

/* An allocator may call before we have started, when dlsym could call back into it. */
#define NEXT_OR_SYSCALL(name, number, ...) \
    (next.name ? (long)NEXT(name)(__VA_ARGS__) : syscall(number, __VA_ARGS__))

enum { SEGMENT = 1 << 20, MOST_SEGMENTS = 1 << 16, HEADER = 12, OVERHEAD = 16 };

/* What goes between the reader and the daemon. protocol.py has the same, and explains it. */

struct ticket {
    char address[48];
    uint8_t secret[16], proof[16];
};

#define GET_TICKET _IOR(0xF5, 3, struct ticket)
#define GET_REAL_FILE _IOR(0xF5, 4, struct ticket)

struct identity {
    uint64_t device, inode;
};

struct key {
    struct identity file;
    uint64_t process, descriptor;
};

struct range {
    uint64_t start, stop;
};

struct request {
    uint8_t secret[16];
    struct key key;
    uint64_t question, version, offset, most;
    struct range had;
};

struct reply {
    uint8_t proof[16];
    uint64_t outcome, version, size, generation, is_exposed, count;
};

struct board {
    _Atomic uint64_t bytes_read, generation;
};

enum question { PLAN, READ, REAL_FILE };
enum outcome { SERVED, FAILED, UNANSWERED };
enum { CONTINUES = 1, ASK_DAEMON = 2 };

/* plan.c */

struct plan {
    size_t count;
    const uint64_t *starts, *offsets;
    const uint32_t *crcs;
    const uint8_t *flags;
};

#define PLAN_BYTES(count) (8 + (size_t)(count) * (8 + 8 + 4 + 1))

/* `data` has PLAN_BYTES(count). The plan is empty unless its segments make up exactly `size`. */
struct plan plan_of(const void *data, size_t count, uint64_t size);
/* The segment that holds an offset below the size, in a plan that is not empty. */
size_t segment_at(const struct plan *plan, uint64_t offset);

/* records.c */

struct table {
    size_t size, segments, records;
    const uint64_t *firsts;
    const uint32_t *lengths, *tags; /* little-endian, as in a shard */
};

/* Adjacent records of one segment. */
struct stretch {
    size_t first, last;
    struct range range;
};

struct header {
    uint32_t length, zero, crc;
};

void start_checks(void);
bool is_segment(const struct plan *plan, size_t number, const uint8_t *data);
struct table table_of(const void *data, size_t size, size_t segments);
/* The records of a segment that a range touches. False if the table does not have them. */
bool find_stretch(const struct table *, const struct plan *, size_t number, struct range wanted,
                  struct stretch *found);
struct header header_of(const struct table *table, size_t record);
/* Whether `parts`, which add up to its size, hold those very records. It uses them up. */
bool is_stretch(const struct table *, const struct stretch *, struct iovec *parts);

/* daemon.c */

struct attributes {
    struct identity identity;
    uint64_t size, mtime;
    mode_t mode;
};

struct answer {
    struct reply reply;
    int fds[3]; /* for the caller to close, or -1: the board, source and table, or the real file */
};

enum place { ELSEWHERE, IN_MOUNT, IN_EXPORT };

void find_export(void);
/* False unless it is a regular file. It never waits for a filesystem, and sets errno. */
bool attributes_of(int fd, struct attributes *found);
enum place get_ticket(int fd, const struct attributes *file, struct ticket *ticket);
/* A new descriptor of the real file behind one of the job's own, or -1. It keeps errno. */
int real_file(int fd, mode_t type);
/* `data` gets the plan or the bytes, and has room for the most that the request allows. */
enum outcome ask(const struct ticket *, struct request, void *data, struct answer *);

/* file.c */

/* A descriptor of our own. The program may close it, and use its number for something else. */
struct held {
    int fd;
    uint32_t mark;
    struct identity identity;
};

struct file {
    int fd;
    enum place place;
    struct attributes attributes;
    struct ticket ticket;
    struct key key;
    uint64_t version, size;
    uint8_t *memory; /* FILE_MEMORY bytes for a segment and the plan, or NULL for a single read */
    struct plan plan;
    struct table table;
    bool wants_table;    /* because it is read at random */
    uint64_t generation; /* the board's, when the plan was made */
    bool is_outdated;
    struct board *board;
    size_t board_size;
    struct held source;
    struct range loaded; /* what is in `memory` */
    bool is_exposed;     /* what the daemon said of that */
    struct range had;    /* spans all that it has read */
    uint64_t next;       /* where the last read ended */
    uint64_t jumped_to;  /* where the reads that lead up to that began */
};

#define FILE_MEMORY (SEGMENT + PLAN_BYTES(MOST_SEGMENTS))

enum outcome file_open(struct file *file);
/* As `pread`, but -1 always stands for EIO. */
ssize_t file_read(struct file *file, uint8_t *buffer, size_t size, uint64_t offset);
void file_close(struct file *file);

/* descriptors.c */

enum { AT_POSITION = -1, NOT_OURS = -2 };

void start_descriptors(void);
/* As `pread`, or with AT_POSITION as `read`. NOT_OURS leaves it to libc. */
ssize_t shard_read(int fd, void *buffer, size_t size, off_t offset);
/* These descriptors are being closed, or are new. */
void forget(unsigned first, unsigned last);
/* Closes the descriptors that we can do without. False if there were none. */
bool give_back_descriptors(void);
/* Moves a descriptor out of the program's way. If there is no room, it stays, and -1 is returned. */
int move_aside(int fd);
/* Takes over a descriptor, and moves it aside. It may have to close it. */
struct held hold(int fd);
/* False if a hook has seen it closed. That does for reading, since the bytes are checked. */
bool seems_held(const struct held *held);
void let_go(struct held *held);
