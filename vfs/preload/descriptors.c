/* Knows which descriptors are shards, and keeps the state of each in a slot.
 *
 * A descriptor is looked at when it is first read. Its *mark* then says what it is, and also
 * counts how often that number has been closed. A slot belongs to one descriptor with one mark, so
 * closing ends it. A program can also close a descriptor where no hook sees it. So a shard's
 * descriptor is looked at again for every read, at the cost of a system call.
 *
 * A slot is claimed for the length of one read, and nobody ever waits for it. A thread or a signal
 * handler that finds it claimed takes another. With none left, the daemon answers that one read.
 */
#include "reader.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SLOTS /* tests have fewer, so as to run out of them */
#define SLOTS 1024
#endif

enum { DESCRIPTORS = 1 << 20, LONGEST_READ = 0x7FFFF000 };
enum { UNSEEN, OTHER, OURS, KIND = 3 }; /* the low bits of a mark */
enum { FREE, CLAIMED };                 /* any other owner is `owner_of` a descriptor */

/* These take memory only as far as they are used. */
static _Atomic uint32_t marks[DESCRIPTORS];
static _Atomic uint64_t owners[SLOTS];
static struct file files[SLOTS];
static _Atomic unsigned marks_used, slots_used;
static _Atomic pid_t process;

#pragma weak pthread_testcancel /* an older libc has it only where there are threads */
#pragma weak pthread_atfork     /* musl has this, and glibc the next */
int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));

static void note_process(void) { process = getpid(); }

void start_descriptors(void) {
    note_process();
    if (__register_atfork)
        __register_atfork(NULL, NULL, note_process, NULL);
    else if (pthread_atfork)
        pthread_atfork(NULL, NULL, note_process);
}

static uint64_t owner_of(int fd, uint32_t mark) { return (uint64_t)fd << 32 | mark; }

static uint32_t next_mark(uint32_t mark, unsigned kind) { return (mark | KIND) + 1 + kind; }

static void raise_to(_Atomic unsigned *most, unsigned value) {
    for (unsigned seen = *most; seen < value && !atomic_compare_exchange_weak(most, &seen, value);)
        continue;
}

static bool is_same(const struct identity *one, const struct identity *other) {
    return one->device == other->device && one->inode == other->inode;
}

/* Slots */

static struct file *claim(uint64_t owner) {
    for (unsigned i = 0, count = owner == FREE ? SLOTS : slots_used; i < count; i++) {
        uint64_t expected = owner;
        if (owners[i] == owner && atomic_compare_exchange_strong(&owners[i], &expected, CLAIMED)) {
            raise_to(&slots_used, i + 1);
            return &files[i];
        }
    }
    return NULL;
}

/* A slot keeps its memory for the next file, because new pages are slow. */
static struct file *claim_free(void) {
    struct file *file = claim(FREE);
    if (file && !file->memory) {
        void *memory = mmap(NULL, FILE_MEMORY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) {
            owners[file - files] = FREE;
            return NULL;
        }
        file->memory = memory;
    }
    return file;
}

static void free_closed(void) {
    for (unsigned i = 0, count = slots_used; i < count; i++) {
        uint64_t owner = owners[i];
        if (owner <= CLAIMED || marks[owner >> 32] == (uint32_t)owner) continue;
        if (!atomic_compare_exchange_strong(&owners[i], &owner, CLAIMED)) continue;
        file_close(&files[i]);
        owners[i] = FREE;
    }
}

static void put_back(struct file *file, int fd, uint32_t mark) {
    owners[file - files] = owner_of(fd, mark);
    if (marks[fd] != mark) free_closed();
}

void forget(unsigned first, unsigned last) {
    int saved = errno;
    bool had_ours = false;
    for (unsigned fd = first, count = marks_used; fd <= last && fd < count; fd++) {
        uint32_t mark = marks[fd];
        if ((mark & KIND) == OURS) {
            /* The child of vfork has its parent's memory, but descriptors of its own. */
            if (getpid() != process) continue;
            had_ours = true;
        }
        marks[fd] = next_mark(mark, UNSEEN);
    }
    if (had_ours) free_closed();
    errno = saved;
}

/* Our own descriptors */

/* They go to the top eighth of the first 1,024, so that the program gets the numbers it expects. */
int move_aside(int fd) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit)) return -1;
    int moved = (int)syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, MIN(limit.rlim_cur, 1024) / 8 * 7);
    if (moved >= 0) syscall(SYS_close, fd);
    return moved;
}

struct held hold(int fd) {
    struct held none = {.fd = -1}, held = none;
    struct attributes found;
    if (fd < 0) return none;
    if (attributes_of(fd, &found)) held.fd = move_aside(fd);
    if ((unsigned)held.fd >= DESCRIPTORS) {
        syscall(SYS_close, held.fd < 0 ? fd : held.fd);
        return none;
    }
    raise_to(&marks_used, (unsigned)held.fd + 1);
    marks[held.fd] = held.mark = next_mark(marks[held.fd], OURS);
    held.identity = found.identity;
    return held;
}

bool seems_held(const struct held *held) { return held->fd >= 0 && marks[held->fd] == held->mark; }

static bool is_held(const struct held *held) {
    struct attributes found;
    return seems_held(held) && attributes_of(held->fd, &found) &&
           is_same(&found.identity, &held->identity);
}

void let_go(struct held *held) {
    if (is_held(held)) {
        marks[held->fd] = next_mark(held->mark, UNSEEN);
        syscall(SYS_close, held->fd);
    }
    held->fd = -1;
}

/* The daemon then answers for those shards. */
bool give_back_descriptors(void) {
    int saved = errno;
    bool had_any = false;
    for (unsigned i = 0, count = getpid() == process ? slots_used : 0; i < count; i++) {
        uint64_t owner = owners[i];
        if (owner <= CLAIMED || !atomic_compare_exchange_strong(&owners[i], &owner, CLAIMED)) continue;
        had_any |= files[i].source.fd >= 0;
        let_go(&files[i].source);
        owners[i] = owner;
    }
    free_closed();
    errno = saved;
    return had_any;
}

/* Reading */

/* In a mount, all the versions of a path have one inode number. An export's files may be damaged. */
static bool is_still_open(struct file *file) {
    const struct attributes *was = &file->attributes;
    struct attributes now;
    if (!attributes_of(file->fd, &now) || !is_same(&now.identity, &was->identity)) return false;
    return file->place == IN_EXPORT || (now.size == was->size && now.mtime == was->mtime);
}

/* Threads and processes may share a position. Each moves it first, and so gets a range of its own. */
static ssize_t read_from(struct file *file, void *buffer, size_t size, off_t offset) {
    if (offset != AT_POSITION) return file_read(file, buffer, size, (uint64_t)offset);
    long position = syscall(SYS_lseek, file->fd, 0, SEEK_CUR);
    if (position < 0) return NOT_OURS;
    if ((uint64_t)position >= file->size) return 0;
    size = MIN(size, file->size - (uint64_t)position);
    long end = syscall(SYS_lseek, file->fd, size, SEEK_CUR);
    if (end < 0) return NOT_OURS;
    ssize_t done = file_read(file, buffer, size, (uint64_t)end - size);
    if (done != (ssize_t)size) syscall(SYS_lseek, file->fd, MAX(done, 0) - (long)size, SEEK_CUR);
    return done;
}

static void change_mark(int fd, uint32_t from, uint32_t to) {
    atomic_compare_exchange_strong(&marks[fd], &from, to);
}

/* Fills in what a descriptor is. If it is no shard, its mark then says so. */
static bool is_shard(struct file *file, uint32_t mark) {
    if (attributes_of(file->fd, &file->attributes))
        file->place = get_ticket(file->fd, &file->attributes, &file->ticket);
    else if (errno == EBADF)
        return false; /* nothing would clear a mark on a number that is not open */
    if (file->place == ELSEWHERE) change_mark(file->fd, mark, next_mark(mark, OTHER));
    return file->place != ELSEWHERE;
}

static ssize_t read_with_no_slot_yet(int fd, void *buffer, size_t size, off_t offset) {
    raise_to(&marks_used, (unsigned)fd + 1);
    uint32_t mark = marks[fd], ours = (mark & ~(uint32_t)KIND) | OURS;
    bool was_begun = mark == ours;
    struct file alone = {.fd = fd}, *file = &alone;
    if (!is_shard(&alone, mark)) return NOT_OURS;
    alone.key = (struct key){alone.attributes.identity, (uint64_t)process, owner_of(fd, ours)};
    alone.wants_table = (offset == AT_POSITION ? syscall(SYS_lseek, fd, 0, SEEK_CUR) : offset) > 0;
    struct file *slot = claim_free();
    if (slot) {
        alone.memory = slot->memory;
        *slot = alone;
        file = slot;
    }

    enum outcome outcome = file_open(file);
    if (outcome != SERVED) {
        if (slot) owners[slot - files] = FREE;
        /* An export's own bytes may not go on from those that its daemon has given. */
        if (outcome == FAILED || (was_begun && alone.place == IN_EXPORT)) return -1;
        if (!was_begun) change_mark(fd, mark, next_mark(mark, OTHER));
        return NOT_OURS;
    }
    change_mark(fd, mark, ours);
    ssize_t done = read_from(file, buffer, size, offset);
    if (slot)
        put_back(slot, fd, ours);
    else
        file_close(file);
    return done;
}

static ssize_t read_unless_other(int fd, uint32_t mark, void *buffer, size_t size, off_t offset) {
    struct file *file = (mark & KIND) == OURS ? claim(owner_of(fd, mark)) : NULL;
    if (file && is_still_open(file)) {
        ssize_t done = read_from(file, buffer, size, offset);
        put_back(file, fd, mark);
        return done;
    }
    if (file) {
        change_mark(fd, mark, next_mark(mark, UNSEEN));
        put_back(file, fd, mark);
    }
    return read_with_no_slot_yet(fd, buffer, size, offset);
}

ssize_t shard_read(int fd, void *buffer, size_t size, off_t offset) {
    if ((unsigned)fd >= DESCRIPTORS) return NOT_OURS;
    uint32_t mark = marks[fd];
    if ((mark & KIND) == OTHER || !size || !buffer || !process) return NOT_OURS;
    if (pthread_testcancel) pthread_testcancel();
    int saved = errno;
    ssize_t done = read_unless_other(fd, mark, buffer, MIN(size, LONGEST_READ), offset);
    errno = done == -1 ? EIO : saved;
    return done;
}
