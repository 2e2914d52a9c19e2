/* The calls on the job's own files that FUSE can't pass on faithfully. Each is made on the real
 * file instead, through the daemon's descriptor of it. For any other file it goes on as it is.
 */
#include "reader.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static struct {
    void *_Atomic mmap, *_Atomic write, *_Atomic writev, *_Atomic flock;
} next;

static void done_with(int real) {
    int saved = errno;
    if (real >= 0) syscall(SYS_close, real);
    errno = saved;
}

/* A mapping of the mount's file would have pages of its own, which no other rank sees. So the kernel
 * refuses a shared one, with ENODEV. Code stays in the mount, which may be `noexec`. */
HOOK void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
    bool is_data = !(flags & MAP_ANONYMOUS) && !(protection & PROT_EXEC);
    int real = is_data ? real_file(fd, S_IFREG) : -1;
    long mapping =
        NEXT_OR_SYSCALL(mmap, SYS_mmap, address, size, protection, flags, real < 0 ? fd : real, offset);
    done_with(real);
    return (void *)mapping;
}

HOOK void *mmap64(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap")));

/* FUSE splits a long append, so that another rank's could come in between. It also takes the new
 * position from the size that it last saw. Returns NOT_OURS for any other write. */
static ssize_t append(int fd, const struct iovec *parts, int count) {
    int saved = errno;
    long flags = syscall(SYS_fcntl, fd, F_GETFL);
    errno = saved;
    int real = flags >= 0 && flags & O_APPEND ? real_file(fd, S_IFREG) : -1;
    if (real < 0) return NOT_OURS;
    ssize_t done = syscall(SYS_fcntl, real, F_SETFL, O_APPEND);
    if (!done) done = syscall(SYS_writev, real, parts, count);
    if (done > 0) syscall(SYS_lseek, fd, syscall(SYS_lseek, real, 0L, SEEK_CUR), SEEK_SET);
    done_with(real);
    return done;
}

HOOK ssize_t write(int fd, const void *data, size_t size) {
    ssize_t done = append(fd, &(struct iovec){(void *)data, size}, 1);
    return done != NOT_OURS ? done : NEXT_OR_SYSCALL(write, SYS_write, fd, data, size);
}

HOOK ssize_t writev(int fd, const struct iovec *parts, int count) {
    ssize_t done = append(fd, parts, count);
    return done != NOT_OURS ? done : NEXT_OR_SYSCALL(writev, SYS_writev, fd, parts, count);
}

/* The kernel keeps the lock of a folder to one mount. The daemon's descriptor holds the real one,
 * for as long as the job's is open. */
HOOK int flock(int fd, int operation) {
    int real = real_file(fd, S_IFDIR);
    int result = (int)NEXT_OR_SYSCALL(flock, SYS_flock, real < 0 ? fd : real, operation);
    done_with(real);
    return result;
}

__attribute__((constructor)) static void start(void) {
    int saved = errno;
    (void)NEXT(mmap), (void)NEXT(write), (void)NEXT(writev), (void)NEXT(flock);
    errno = saved;
}
