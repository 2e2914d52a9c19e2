/* Finds the daemon behind a descriptor, and asks it.
 *
 * Each request has a connection of its own. So there is none for a fork to share, or for the
 * program to close.
 */
#include "reader.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

/* An export has no mount to ask for a ticket, so `run` names a file that has one. */
static const struct ticket_file {
    uint64_t protocol;
    struct ticket ticket;
    struct identity shards[]; /* sorted */
} *export;
static size_t shard_count;

void find_export(void) {
    const char *path = getauxval(AT_SECURE) ? NULL : getenv("TFRECORDFS_EXPORT_TICKET");
    int fd = path ? (int)syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0) return;
    struct attributes file;
    if (attributes_of(fd, &file) && file.size >= sizeof *export) {
        const struct ticket_file *found = mmap(NULL, file.size, PROT_READ, MAP_PRIVATE, fd, 0);
        if (found != MAP_FAILED && found->protocol == GET_TICKET) {
            export = found;
            shard_count = (file.size - sizeof *export) / sizeof *export->shards;
        }
    }
    syscall(SYS_close, fd);
}

bool attributes_of(int fd, struct attributes *found) {
    struct statx file;
    int flags = AT_EMPTY_PATH | AT_STATX_DONT_SYNC;
    if (syscall(SYS_statx, fd, "", flags, STATX_BASIC_STATS, &file)) return false;
    *found = (struct attributes){
        {makedev(file.stx_dev_major, file.stx_dev_minor), file.stx_ino},
        file.stx_size,
        (uint64_t)file.stx_mtime.tv_sec * 1000000000 + file.stx_mtime.tv_nsec,
        file.stx_mode,
    };
    errno = 0;
    return S_ISREG(file.stx_mode);
}

static int compare(const void *one, const void *other) {
    const struct identity *a = one, *b = other;
    if (a->device != b->device) return a->device < b->device ? -1 : 1;
    return (a->inode > b->inode) - (a->inode < b->inode);
}

enum place get_ticket(int fd, const struct attributes *file, struct ticket *ticket) {
    const struct identity *identity = &file->identity;
    if (shard_count && bsearch(identity, export->shards, shard_count, sizeof *identity, compare)) {
        *ticket = export->ticket;
        return syscall(SYS_fcntl, fd, F_GETFL) & (O_ACCMODE | O_PATH) ? ELSEWHERE : IN_EXPORT;
    }
    /* An ioctl on a stranger's filesystem could be slow. So only a file that looks like ours is asked:
     * it has no block device, and its inode number is a large hash with bit 1 set (see version.py). */
    bool is_likely = !major(identity->device) && identity->inode >> 32 && identity->inode & 2;
    memset(ticket, 0, sizeof *ticket);
    if (!is_likely || syscall(SYS_ioctl, fd, GET_TICKET, ticket)) return ELSEWHERE;
    return ticket->address[0] ? IN_MOUNT : ELSEWHERE;
}

int real_file(int fd, mode_t type) {
    int saved = errno;
    struct attributes file = {0};
    struct ticket ticket = {0};
    struct answer answer = {.fds = {-1, -1, -1}};
    attributes_of(fd, &file);
    bool is_likely = (file.mode & S_IFMT) == type && !major(file.identity.device);
    if (is_likely && !syscall(SYS_ioctl, fd, GET_REAL_FILE, &ticket) && ticket.address[0])
        ask(&ticket, (struct request){.question = REAL_FILE}, NULL, &answer);
    errno = saved;
    return answer.fds[0];
}

#define UNINTERRUPTED(...) TEMP_FAILURE_RETRY(syscall(__VA_ARGS__))

static bool receive(int connection, uint8_t *data, size_t size) {
    for (long got; size; data += got, size -= (size_t)got) {
        got = UNINTERRUPTED(SYS_recvfrom, connection, data, size, MSG_WAITALL, NULL, NULL);
        if (got <= 0) return false;
    }
    return true;
}

/* Descriptors come with the first byte. Those for which the table has no room are left out. */
static bool receive_reply(int connection, struct answer *answer) {
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof answer->fds)];
    } control;
    struct iovec part = {&answer->reply, sizeof answer->reply};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof answer->fds)}; /* with no padding */
    long got = UNINTERRUPTED(SYS_recvmsg, connection, &message, MSG_CMSG_CLOEXEC);
    if (got <= 0) return false;
    if (message.msg_controllen && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(answer->fds, CMSG_DATA(&control.header), control.header.cmsg_len - CMSG_LEN(0));
    return receive(connection, (uint8_t *)&answer->reply + got, part.iov_len - (size_t)got);
}

static enum outcome converse(int connection, const struct ticket *ticket,
                             const struct request *request, void *data, struct answer *answer) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path + 1, ticket->address, sizeof ticket->address);
    size_t length = offsetof(struct sockaddr_un, sun_path) + 1 + sizeof ticket->address;
    if (UNINTERRUPTED(SYS_connect, connection, &address, length)) return UNANSWERED;
    long sent = UNINTERRUPTED(SYS_sendto, connection, request, sizeof *request, MSG_NOSIGNAL, NULL, 0);
    if (sent != sizeof *request || !receive_reply(connection, answer)) return UNANSWERED;

    const struct reply *reply = &answer->reply;
    if (memcmp(reply->proof, ticket->proof, sizeof reply->proof) || reply->count > request->most)
        return UNANSWERED;
    if (reply->outcome != SERVED) return reply->outcome == FAILED ? FAILED : UNANSWERED;
    size_t size = request->question == PLAN && reply->count ? PLAN_BYTES(reply->count) : reply->count;
    return receive(connection, data, size) ? SERVED : UNANSWERED;
}

enum outcome ask(const struct ticket *ticket, struct request request, void *data,
                 struct answer *answer) {
    *answer = (struct answer){.fds = {-1, -1, -1}};
    int connection = (int)syscall(SYS_socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0) return UNANSWERED;
    int moved = move_aside(connection); /* the answer may take minutes */
    if (moved >= 0) connection = moved;
    memcpy(request.secret, ticket->secret, sizeof request.secret);
    enum outcome outcome = converse(connection, ticket, &request, data, answer);
    syscall(SYS_close, connection);
    for (int i = 0; i < 3 && (outcome != SERVED || request.question == READ); i++) {
        if (answer->fds[i] >= 0) syscall(SYS_close, answer->fds[i]);
        answer->fds[i] = -1;
    }
    return outcome;
}
