/* Takes this library out of LD_PRELOAD for a program that could not load it, since that program's
 * loader would print an error. It may be built for another machine, such as a 32-bit one, or be
 * started in a sandbox that lacks the library's path.
 *
 * The child of vfork calls these, so they use only the stack.
 */
#include "reader.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define VARIABLE "LD_PRELOAD="

static struct {
    void *_Atomic execve, *_Atomic execvpe, *_Atomic posix_spawn, *_Atomic posix_spawnp;
} next;

static Dl_info library;

union head {
    Elf64_Ehdr elf;
    char text[256];
};

static bool read_head(const char *path, union head *head) {
    memset(head, 0, sizeof *head);
    long fd = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return false;
    syscall(SYS_pread64, fd, head, sizeof *head - 1, 0L);
    syscall(SYS_close, fd);
    return true;
}

/* As execvp would find it. `found` has PATH_MAX bytes. */
static const char *in_path(const char *name, char *found) {
    const char *folders = getenv("PATH");
    size_t length = strlen(name);
    if (strchr(name, '/')) return name;
    for (const char *folder = folders ? folders : "/bin:/usr/bin", *end;; folder = end + 1) {
        size_t size = (size_t)((end = strchrnul(folder, ':')) - folder);
        if (size + length + 2 <= PATH_MAX) {
            memcpy(found, folder, size);
            if (size) found[size++] = '/';
            memcpy(found + size, name, length + 1);
            if (!access(found, X_OK)) return found;
        }
        if (!*end) return name;
    }
}

static bool can_load_us(const char *program, bool searches) {
    union head ours, theirs, script;
    char found[PATH_MAX];
    if (!read_head(library.dli_fname, &ours)) return errno == EMFILE;
    read_head(searches ? in_path(program, found) : program, &theirs);
    if (!memcmp(theirs.text, "#!", 2)) {
        script = theirs;
        char *interpreter = script.text + 2 + strspn(script.text + 2, " \t");
        interpreter[strcspn(interpreter, " \t\n")] = '\0';
        read_head(interpreter, &theirs);
    }
    if (memcmp(theirs.text, ELFMAG, SELFMAG)) return true;
    return theirs.text[EI_CLASS] == ours.text[EI_CLASS] && theirs.elf.e_machine == ours.elf.e_machine;
}

/* An environment, and what has to change in it. */
struct change {
    size_t count, position; /* of all its variables, and of ours */
    size_t size;            /* of ours with its NUL, or 0 if nothing has to change */
};

static struct change change_for(const char *program, bool searches, char *const *environment) {
    int saved = errno;
    struct change change = {0};
    for (; environment && environment[change.count]; change.count++) {
        const char *each = environment[change.count];
        if (!strncmp(each, VARIABLE, strlen(VARIABLE)) && strstr(each, library.dli_fname))
            change.position = change.count, change.size = strlen(each) + 1;
    }
    if (change.size && can_load_us(program, searches)) change.size = 0;
    errno = saved;
    return change;
}

static char *const *changed(char *const *environment, struct change change, char **copy, char *text) {
    if (!change.size) return environment;
    memcpy(copy, environment, (change.count + 1) * sizeof *copy);
    copy[change.position] = memcpy(text, environment[change.position], change.size);
    char *ours = strstr(text, library.dli_fname), *rest = ours + strlen(library.dli_fname);
    memmove(ours, rest, strlen(rest) + 1); /* loaders pass over an empty entry */
    return copy;
}

/* Declares `fit`, the environment for a program. */
#define FIT(program, searches, environment)                                              \
    start();                                                                             \
    struct change change = change_for(program, searches, environment);                   \
    char *copy[change.size ? change.count + 1 : 1], text[change.size + 1];               \
    char *const *fit = changed(environment, change, copy, text)

/* Another library's constructor may start a program before ours has run. */
__attribute__((constructor)) static void start(void) {
    if (library.dli_fname) return;
    int saved = errno;
    (void)NEXT(execve), (void)NEXT(execvpe), (void)NEXT(posix_spawn), (void)NEXT(posix_spawnp);
    dladdr(&library, &library);
    errno = saved;
}

/* For `run`, which starts the first program, and is not preloaded itself. */
HOOK bool tfrecordfs_fits(const char *name) { return can_load_us(name, true); }

HOOK int execve(const char *path, char *const arguments[], char *const environment[]) {
    FIT(path, false, environment);
    return NEXT(execve)(path, arguments, fit);
}

HOOK int execvpe(const char *name, char *const arguments[], char *const environment[]) {
    FIT(name, true, environment);
    return NEXT(execvpe)(name, arguments, fit);
}

HOOK int posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                     const posix_spawnattr_t *attributes, char *const arguments[],
                     char *const environment[]) {
    FIT(path, false, environment);
    return NEXT(posix_spawn)(child, path, actions, attributes, arguments, fit);
}

HOOK int posix_spawnp(pid_t *child, const char *name, const posix_spawn_file_actions_t *actions,
                      const posix_spawnattr_t *attributes, char *const arguments[],
                      char *const environment[]) {
    FIT(name, true, environment);
    return NEXT(posix_spawnp)(child, name, actions, attributes, arguments, fit);
}

/* Inside libc, the rest would reach the system call without passing the hooks above. */

HOOK int execv(const char *path, char *const arguments[]) { return execve(path, arguments, environ); }

HOOK int execvp(const char *name, char *const arguments[]) { return execvpe(name, arguments, environ); }

static int exec_list(__typeof__(&execve) run, const char *program, const char *first, va_list rest,
                     bool has_environment) {
    size_t count = 1;
    va_list counting;
    va_copy(counting, rest);
    for (const char *each = first; each; each = va_arg(counting, char *)) count++;
    va_end(counting);
    char *arguments[count];
    arguments[0] = (char *)first;
    for (size_t i = 1; i < count; i++) arguments[i] = va_arg(rest, char *);
    return run(program, arguments, has_environment ? va_arg(rest, char **) : environ);
}

#define LIST_HOOK(name, run, has_environment)                             \
    HOOK int name(const char *program, const char *first, ...) {          \
        va_list rest;                                                     \
        va_start(rest, first);                                            \
        int result = exec_list(run, program, first, rest, has_environment); \
        va_end(rest);                                                     \
        return result;                                                    \
    }

LIST_HOOK(execl, execve, false)
LIST_HOOK(execle, execve, true)
LIST_HOOK(execlp, execvpe, false)
