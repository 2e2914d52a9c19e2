/* A program that does to its descriptors whatever a training process may do.
 *
 *     host SCENARIO SHARD EXPECTED OTHER
 *
 * SHARD must read as the plain file EXPECTED does, and OTHER is a plain file of x's. Any wrong
 * result ends it with the line's number.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(truth) ((truth) ? (void)0 : (dprintf(2, "line %d, errno %d\n", __LINE__, errno), _exit(1)))

enum { LONGEST = 70000 };

static char **arguments;
static const char *shard, *other, *expected;
static long size;

static int open_shard(void) {
    int fd = open(shard, O_RDONLY);
    CHECK(fd >= 0);
    return fd;
}

static long check_at(int fd, long offset, long wanted) {
    char buffer[LONGEST];
    long got = pread(fd, buffer, wanted, offset);
    CHECK(got == MAX(0, MIN(wanted, size - offset)));
    CHECK(!got || !memcmp(buffer, expected + offset, got));
    return got;
}

static void check_from(int fd, long offset) {
    for (long got; (got = check_at(fd, offset, LONGEST));) offset += got;
}

static void check_next(int fd, long offset, long wanted) {
    char buffer[LONGEST];
    long got = read(fd, buffer, wanted);
    CHECK(got == MAX(0, MIN(wanted, size - offset)));
    CHECK(!got || !memcmp(buffer, expected + offset, got));
    CHECK(lseek(fd, 0, SEEK_CUR) == offset + got);
}

static void check_other(int fd, long offset) {
    char buffer[4];
    CHECK(pread(fd, buffer, 4, offset) == 4 && !memcmp(buffer, "xxxx", 4));
}

static int entries(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static void check_child(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void seeking(void) {
    int fd = open_shard(), twin = dup(fd);
    unsigned seed = 1;
    for (int i = 0; i < 100; i++) {
        long offset = rand_r(&seed) % (size + 1000), wanted = rand_r(&seed) % LONGEST;
        CHECK(lseek(fd, offset, SEEK_SET) == offset);
        check_next(i % 2 ? fd : twin, offset, wanted);
        check_at(fd, rand_r(&seed) % (size + 1000), wanted);
    }
    CHECK(lseek(fd, size - 5, SEEK_SET) >= 0);
    check_next(fd, size - 5, 100);
    check_next(twin, size, 100);
    char *all = malloc(size + 9);
    CHECK(pread(fd, all, size + 9, 0) == size && !memcmp(all, expected, size));
    CHECK(pread(fd, all, 1, -1) == -1 && errno == EINVAL);
    free(all);
}

static void manners(void) {
    int descriptors = entries("/proc/self/fd"), threads = entries("/proc/self/task");
    int fd = open_shard(), plain = open(other, O_RDONLY);
    errno = EDOM;
    check_from(fd, 0);
    check_other(plain, 0);
    CHECK(errno == EDOM && entries("/proc/self/task") == threads);
    int following = dup(0);
    CHECK(following == plain + 1);
    errno = EDOM;
    CHECK(!close(fd) && !close(plain) && !close(following) && errno == EDOM);
    char byte;
    CHECK(read(fd, &byte, 1) == -1 && errno == EBADF && close(-1) == -1 && errno == EBADF);
    CHECK(entries("/proc/self/fd") == descriptors);
}

/* Each way of giving a number to another file, in the middle of reading. */
static void reuse(void) {
    enum { CLOSE, FCLOSE, CLOSE_RANGE, DUP2, DUP3, FREOPEN, UNSEEN, BOTH_UNSEEN, FOPEN, PIPE, WAYS };
    for (int way = 0; way < WAYS; way++) {
        int fd = open_shard(), plain = open(other, O_RDONLY), ends[2];
        char byte;
        check_at(fd, 0, 100);
        if (way == CLOSE) close(fd);
        if (way == FCLOSE) fclose(fdopen(fd, "r"));
        if (way == CLOSE_RANGE) close_range(fd, fd, 0);
        if (way == DUP2) CHECK(dup2(plain, fd) == fd);
        if (way == DUP3) CHECK(dup3(plain, fd, O_CLOEXEC) == fd);
        if (way == FREOPEN) CHECK(fileno(freopen(other, "r", fdopen(fd, "r"))) == fd);
        if (way >= UNSEEN) syscall(SYS_close, fd); /* which no hook sees */
        if (way < DUP2) CHECK(syscall(SYS_openat, AT_FDCWD, other, O_RDONLY) == fd);
        if (way == UNSEEN) CHECK(open(other, O_RDONLY) == fd);
        if (way == BOTH_UNSEEN) CHECK(dup(plain) == fd);
        if (way == FOPEN) CHECK(fileno(fopen(other, "r")) == fd);
        if (way == PIPE) {
            CHECK(!pipe(ends) && ends[0] == fd && write(ends[1], "p", 1) == 1);
            CHECK(read(fd, &byte, 1) == 1 && byte == 'p' && !close(ends[1]));
        } else {
            check_other(fd, 100);
        }
        int again = open_shard();
        CHECK(dup2(again, fd) == fd);
        check_at(fd, 104, 100);
        closefrom(fd);
    }
}

/* The reader's own descriptors are closed, and their numbers taken. It must leave those alone. */
static void sweeping(void) {
    for (int way = 0; way < 3; way++) {
        int fd = open_shard(), plain = open(other, O_RDONLY);
        check_at(fd, 0, 100);
        if (way == 0) close_range(plain + 1, ~0u, 0);
        for (int n = plain + 1; way && n < 1000; n++)
            CHECK((way == 1 ? dup2(plain, n) : syscall(SYS_dup3, plain, n, 0)) == n);
        check_from(fd, 100);
        close(fd);
        for (int n = plain + 1; way && n < 1000; n++) check_other(n, 0);
        closefrom(plain);
    }
}

static void forking(void) {
    int fd = open_shard();
    check_next(fd, 0, 100);
    pid_t child = fork();
    if (!child) {
        check_next(fd, 100, 100);
        check_from(fd, 0);
        _exit(close(fd));
    }
    check_from(fd, 0);
    check_child(child);
    check_next(fd, 200, 100);
    if (!(child = fork())) {
        dup2(fd, 0);
        execl(arguments[0], arguments[0], "inherited", shard, arguments[3], other, NULL);
    }
    check_child(child);
    check_next(fd, 400, 100);
#if !defined(__SANITIZE_THREAD__) /* which turns vfork into fork */
    int descriptors = entries("/proc/self/fd");
    if (!(child = vfork())) _exit(close_range(3, ~0u, 0));
    check_child(child);
    check_from(fd, 500);
    CHECK(entries("/proc/self/fd") == descriptors);
    check_at(fd, 0, 100);
    if (!(child = _Fork())) { /* which runs no handlers */
        CHECK(dup2(open(other, O_RDONLY), fd) == fd);
        check_other(fd, 100);
        _exit(0);
    }
    check_child(child);
#endif
}

static void inherited(void) { check_next(0, 300, 100); }

static int shared, common;
static atomic_long bytes, sum;

static void *work(void *number) {
    unsigned seed = (unsigned)(long)number;
    unsigned char buffer[5000];
    for (long got; (got = read(common, buffer, sizeof buffer)); bytes += got) {
        long part = 0;
        for (long i = 0; i < got; i++) part += buffer[i];
        sum += part;
        CHECK(got > 0);
    }
    for (int i = 0; i < 10; i++) {
        int own = open_shard(), plain = open(other, O_RDONLY);
        check_at(own, rand_r(&seed) % size, LONGEST);
        check_at(shared, rand_r(&seed) % size, LONGEST);
        check_other(plain, 0);
        close(own), close(plain);
    }
    return NULL;
}

static void threads(void) {
    pthread_t workers[8];
    shared = open_shard(), common = open_shard();
    for (long i = 0; i < 8; i++) pthread_create(&workers[i], NULL, work, (void *)i);
    for (int i = 0; i < 10; i++) { /* while the others are inside the reader */
        pid_t child = fork();
        if (!child) _exit(!check_at(shared, 7, 100));
        check_child(child);
    }
    for (int i = 0; i < 8; i++) pthread_join(workers[i], NULL);
    for (long i = 0; i < size; i++) sum -= (unsigned char)expected[i];
    CHECK(bytes == size && !sum && lseek(common, 0, SEEK_CUR) == size);
}

static volatile sig_atomic_t alarms;

static void on_alarm(int number) {
    int saved = errno;
    if (alarms < 50) check_at(shared, alarms++ * 99991L % size, number);
    errno = saved;
}

static void signals(void) {
    shared = open_shard();
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL); /* with no SA_RESTART */
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    while (alarms < 50) check_from(shared, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

static void full_table(void) {
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64});
    int early = open_shard(), late = open_shard(), last = -1;
    check_at(early, 0, 100);
    for (int fd; (fd = dup(2)) >= 0;) last = fd;
    check_from(early, 100);
    for (int free = 0; free < 4; free++) { /* too few for the connection and what it brings */
        if (free) close(late), close(last - free), late = open_shard();
        check_from(late, 0);
    }
}

/* It can open as many shards as it could without the reader, and create files with their modes. */
static void many_opens(void) {
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64});
    int room = 64 - (entries("/proc/self/fd") - 3), last = -1; /* less ".", ".." and the listing */
    for (int i = 0; i < room; i++) check_at(last = open_shard(), 0, 100);
    CHECK(open(shard, O_RDONLY) == -1 && errno == EMFILE && !close(last));
    struct stat found;
    umask(0);
    CHECK(!fstat(openat(AT_FDCWD, "/tmp", O_TMPFILE | O_RDWR, 0641), &found));
    CHECK((found.st_mode & 0777) == 0641);
    closefrom(3); /* the leak checker needs some */
}

static void *read_for_ever(void *nothing) {
    for (;;) check_at(shared, 0, 100);
    return nothing;
}

static void cancelling(void) {
    pthread_t reader;
    check_at(shared = open_shard(), 0, 100);
    pthread_create(&reader, NULL, read_for_ever, NULL);
    CHECK(!pthread_cancel(reader) && !pthread_join(reader, NULL));
}

/* The number of another file, which is closed where no hook sees it, goes to a shard. */
static void after_a_pipe(void) {
    char byte;
    FILE *pipe = popen("echo", "r");
    int fd = fileno(pipe);
    CHECK(read(fd, &byte, 1) == 1 && !pclose(pipe) && open_shard() == fd);
    check_from(fd, 0);
}

static long resident(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%*d %ld", &pages) == 1 && !fclose(file));
    return pages * getpagesize();
}

static void many_files(void) {
    int fds[300], descriptors = entries("/proc/self/fd");
    long before = resident();
    for (int i = 0; i < 300; i++) check_next(fds[i] = open_shard(), 0, 100);
    for (int i = 0; i < 300; i++) check_next(fds[i], 100, LONGEST);
#ifdef SLOTS
    CHECK(entries("/proc/self/fd") <= descriptors + 300 + SLOTS);
#else
    CHECK(resident() - before < 310 << 20);
#endif
    for (int i = 0; i < 300; i++) close(fds[i]);
    CHECK(before && entries("/proc/self/fd") == descriptors);
}

/* For each line on stdin it reads the shard, and says how far it got before an error. */
static void on_request(void) {
    static char buffer[LONGEST];
    while (getchar() == '\n') {
        long at = 0, got;
        int fd = open_shard();
        for (; (got = pread(fd, buffer, LONGEST, at)) > 0; at += got)
            CHECK(at + got <= size && !memcmp(buffer, expected + at, got));
        CHECK(!got || errno == EIO);
        close(fd);
        dprintf(1, "%ld\n", at);
    }
}

int main(int count, char **given) {
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {
#define S(name) {#name, name}
        S(seeking), S(manners), S(reuse),      S(sweeping),   S(forking),    S(inherited),
        S(threads), S(signals), S(full_table), S(many_files), S(on_request), S(many_opens),
        S(cancelling), S(after_a_pipe),
    };
    struct stat found;
    CHECK(count == 5);
    arguments = given, shard = given[2], other = given[4];
    int fd = open(given[3], O_RDONLY);
    CHECK(!fstat(fd, &found));
    expected = mmap(NULL, size = found.st_size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, fd, 0);
    close(fd);
    for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++)
        if (!strcmp(given[1], scenarios[i].name)) return scenarios[i].run(), 0;
    return 2;
}
