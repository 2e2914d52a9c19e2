/* The functions of libc that the reader takes over. Each passes on what is not for a shard. */
#include "reader.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct {
    void *_Atomic read, *_Atomic pread, *_Atomic open, *_Atomic openat, *_Atomic close,
        *_Atomic fclose, *_Atomic freopen, *_Atomic dup2, *_Atomic dup3, *_Atomic close_range,
        *_Atomic closefrom;
} next;

HOOK ssize_t read(int fd, void *buffer, size_t size) {
    ssize_t done = shard_read(fd, buffer, size, AT_POSITION);
    return done != NOT_OURS ? done : NEXT_OR_SYSCALL(read, SYS_read, fd, buffer, size);
}

HOOK ssize_t pread(int fd, void *buffer, size_t size, off_t offset) {
    ssize_t done = offset < 0 ? NOT_OURS : shard_read(fd, buffer, size, offset);
    return done != NOT_OURS ? done : NEXT_OR_SYSCALL(pread, SYS_pread64, fd, buffer, size, offset);
}

HOOK ssize_t pread64(int, void *, size_t, off_t) __attribute__((alias("pread")));

/* A program that was built with _FORTIFY_SOURCE calls these. */

HOOK ssize_t __read_chk(int fd, void *buffer, size_t size, size_t room) {
    if (size > room) abort();
    return read(fd, buffer, size);
}

HOOK ssize_t __pread_chk(int fd, void *buffer, size_t size, off_t offset, size_t room) {
    if (size > room) abort();
    return pread(fd, buffer, size, offset);
}

HOOK ssize_t __pread64_chk(int, void *, size_t, off_t, size_t) __attribute__((alias("__pread_chk")));

/* A new descriptor may have the number of one that was closed where no hook saw it. And the program
 * must not run out of descriptors because of ours. */

static int open_with(bool is_at, int folder, const char *path, int flags, va_list rest) {
    bool has_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;
    int fd, saved = errno;
    do {
        errno = saved;
        if (!is_at && next.open)
            fd = NEXT(open)(path, flags, mode);
        else
            fd = (int)NEXT_OR_SYSCALL(openat, SYS_openat, folder, path, flags, mode);
    } while (fd < 0 && errno == EMFILE && give_back_descriptors());
    forget((unsigned)fd, (unsigned)fd);
    return fd;
}

HOOK int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int fd = open_with(false, AT_FDCWD, path, flags, rest);
    va_end(rest);
    return fd;
}

HOOK int openat(int folder, const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int fd = open_with(true, folder, path, flags, rest);
    va_end(rest);
    return fd;
}

HOOK int open64(const char *, int, ...) __attribute__((alias("open")));
HOOK int openat64(int, const char *, int, ...) __attribute__((alias("openat")));

/* The rest only tell us that a descriptor is no longer what it was. */

HOOK int close(int fd) {
    forget((unsigned)fd, (unsigned)fd);
    return (int)NEXT_OR_SYSCALL(close, SYS_close, fd);
}

static void forget_stream(FILE *stream) {
    int saved = errno, fd = fileno(stream);
    errno = saved;
    forget((unsigned)fd, (unsigned)fd);
}

HOOK int fclose(FILE *stream) {
    forget_stream(stream);
    return NEXT(fclose)(stream);
}

HOOK FILE *freopen(const char *path, const char *mode, FILE *stream) {
    forget_stream(stream);
    return NEXT(freopen)(path, mode, stream);
}

HOOK FILE *freopen64(const char *, const char *, FILE *) __attribute__((alias("freopen")));

static int replaced(int old, int new) {
    if (new != old) forget((unsigned)new, (unsigned)new);
    return new;
}

HOOK int dup2(int old, int new) { return replaced(old, NEXT(dup2)(old, new)); }

HOOK int dup3(int old, int new, int flags) { return replaced(old, NEXT(dup3)(old, new, flags)); }

#if __GLIBC_PREREQ(2, 34)
/* A program with an older libc may find these two here, and take them to be there. */

HOOK int close_range(unsigned first, unsigned last, int flags) {
    if (!(flags & CLOSE_RANGE_CLOEXEC)) forget(first, last);
    return (int)NEXT_OR_SYSCALL(close_range, SYS_close_range, first, last, flags);
}

HOOK void closefrom(int first) {
    forget(first < 0 ? 0 : (unsigned)first, UINT_MAX);
    if (next.closefrom)
        NEXT(closefrom)(first);
    else if (close_range((unsigned)MAX(first, 0), UINT_MAX, 0))
        for (long fd = MAX(first, 0), most = sysconf(_SC_OPEN_MAX); fd < most; fd++) close((int)fd);
}
#endif

/* AddressSanitizer would refuse to start a program in which we are loaded before it. */
HOOK const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

__attribute__((constructor)) static void start(void) {
    int saved = errno;
    (void)NEXT(read), (void)NEXT(pread), (void)NEXT(close), (void)NEXT(fclose);
    (void)NEXT(open), (void)NEXT(openat), (void)NEXT(freopen);
    (void)NEXT(dup2), (void)NEXT(dup3);
#if __GLIBC_PREREQ(2, 34)
    (void)NEXT(close_range), (void)NEXT(closefrom);
#endif
    start_checks();
    find_export();
    start_descriptors();
    errno = saved;
}
