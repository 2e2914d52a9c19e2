/* Reads one open shard. Only the thread that has claimed a `file` touches it. */
#include "reader.h"

#include <sys/mman.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../index/records/crc32c.h"

void start_files(void) { start_crc(); }

static void map_board(struct file *file, int fd) {
    struct attributes found;
    if (fd < 0) return;
    if (!file->board && attributes_of(fd, &found) && found.size >= sizeof *file->board) {
        void *board = mmap(NULL, sizeof *file->board, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        file->board = board == MAP_FAILED ? NULL : board;
    }
    syscall(SYS_close, fd);
}

static enum outcome get_plan(struct file *file) {
    uint8_t *room = file->memory ? file->memory + SEGMENT : NULL;
    struct request request = {
        .key = file->key, .question = PLAN, .version = file->version, .most = room ? MOST_SEGMENTS : 0};
    struct answer answer;
    let_go(&file->source);
    file->plan = (struct plan){0};
    file->is_outdated = false;
    enum outcome outcome = ask(&file->ticket, request, room, &answer);
    if (outcome != SERVED) return outcome;
    if (!file->version) {
        file->version = answer.reply.version;
        file->size = answer.reply.size;
    }
    if (answer.reply.count) file->plan = plan_of(room, answer.reply.count, file->size);
    file->generation = answer.reply.generation;
    map_board(file, answer.fds[0]);
    file->source = hold(answer.fds[1]);
    return SERVED;
}

enum outcome file_open(struct file *file) {
    file->source.fd = -1;
    return get_plan(file);
}

void file_close(struct file *file) {
    let_go(&file->source);
    if (file->board) munmap(file->board, sizeof *file->board);
    file->board = NULL;
}

static bool has_news(const struct file *file) {
    return file->board && file->board->generation != file->generation;
}

/* A read that goes on inside a large record keeps the plan under which it got the start. */
static void renew_plan(struct file *file, uint64_t offset) {
    if (file->source.fd >= 0 && !is_held(&file->source)) {
        file->source.fd = -1;
        file->is_outdated = true;
    }
    const struct plan *plan = &file->plan;
    if (!plan->count) return;
    if (offset == file->next && plan->flags[segment_at(plan, offset)] & CONTINUES) return;
    if (file->is_outdated || has_news(file)) get_plan(file);
}

static void note_loaded(struct file *file, uint64_t start, uint64_t stop) {
    file->loaded = (struct range){start, stop};
    file->had.start = file->had.stop ? MIN(file->had.start, start) : start;
    file->had.stop = MAX(file->had.stop, stop);
}

static bool read_checked(struct file *file, size_t number) {
    const struct plan *plan = &file->plan;
    size_t size = plan->starts[number + 1] - plan->starts[number];
    long got = syscall(SYS_pread64, file->source.fd, file->memory, size, plan->offsets[number]);
    return got == (long)size && crc32c(file->memory, size) == plan->crcs[number];
}

/* A large record can get no stand-in once a part of it is out, so all of it is checked first. */
static bool load_from_source(struct file *file, size_t number) {
    const struct plan *plan = &file->plan;
    if (!(plan->flags[number] & CONTINUES))
        for (size_t part = number + 1; part < plan->count && plan->flags[part] & CONTINUES; part++)
            if (!read_checked(file, part)) return false;
    if (!read_checked(file, number)) return false;
    note_loaded(file, plan->starts[number], plan->starts[number + 1]);
    if (file->board) file->board->bytes_read += file->loaded.stop - file->loaded.start;
    return true;
}

static enum outcome ask_for(struct file *file, uint8_t *buffer, size_t size, uint64_t offset) {
    struct request request = {.key = file->key, .question = READ, .version = file->version,
                              .offset = offset, .most = size, .had = file->had};
    struct answer answer;
    enum outcome outcome = ask(&file->ticket, request, buffer, &answer);
    file->is_exposed = answer.reply.is_exposed;
    return outcome == SERVED && answer.reply.count != size ? FAILED : outcome;
}

/* Fills `memory` with a range that has `offset` in it. */
static enum outcome load(struct file *file, uint64_t offset) {
    uint64_t stop = offset + MIN(SEGMENT, file->size - offset);
    bool is_damaged = false;
    file->loaded = (struct range){0};
    file->is_exposed = false;
    renew_plan(file, offset);
    if (file->plan.count) {
        size_t number = segment_at(&file->plan, offset);
        stop = file->plan.starts[number + 1];
        if (file->source.fd >= 0 && !(file->plan.flags[number] & ASK_DAEMON)) {
            if (load_from_source(file, number)) return SERVED;
            /* The descriptor may be stale. Closing it also makes room for the connection. */
            let_go(&file->source);
            is_damaged = file->is_outdated = true;
        }
    }
    enum outcome outcome = ask_for(file, file->memory, stop - offset, offset);
    if (outcome == SERVED) note_loaded(file, offset, stop);
    return outcome == UNANSWERED && is_damaged ? FAILED : outcome;
}

ssize_t file_read(struct file *file, uint8_t *buffer, size_t size, uint64_t offset) {
    uint64_t at = offset, stop = offset < file->size ? offset + MIN(size, file->size - offset) : at;
    struct range *loaded = &file->loaded;
    enum outcome outcome = SERVED;
    /* A read from another place may be in the middle of a record that `memory` has otherwise. */
    if (offset != file->next && (file->is_exposed || has_news(file))) *loaded = (struct range){0};
    while (at < stop && outcome == SERVED) {
        uint8_t *place = buffer + (at - offset);
        if (loaded->start <= at && at < loaded->stop) {
            size_t part = MIN(stop, loaded->stop) - at;
            memcpy(place, file->memory + (at - loaded->start), part);
            file->next = at += part;
        } else if (file->memory) {
            outcome = load(file, at);
        } else {
            size_t part = MIN(stop - at, SEGMENT);
            if ((outcome = ask_for(file, place, part, at)) == SERVED) at += part;
        }
    }
    if (outcome == UNANSWERED && file->place == IN_MOUNT) { /* then the kernel has to ask */
        long got = syscall(SYS_pread64, file->fd, buffer + (at - offset), stop - at, at);
        at += (uint64_t)MAX(got, 0);
    }
    return at == offset && at < stop ? -1 : (ssize_t)(at - offset);
}
