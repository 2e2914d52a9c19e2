/* Reads one open shard. Only the thread that has claimed a `file` touches it. */
#include "reader.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A reader goes by records until it has read so much in order. It always does if they are so large,
 * because it can then check most of their bytes where the caller wants them, and copy few. */
enum { IN_ORDER = 128 << 10, LARGE_RECORD = 32 << 10 };

/* Takes over a descriptor, or -1. `size` is the least that will do, and becomes that of the file. */
static void *map(int fd, int access, size_t *size) {
    struct attributes found;
    void *data = MAP_FAILED;
    if (fd < 0) return NULL;
    if (attributes_of(fd, &found) && found.size >= *size)
        data = (void *)syscall(SYS_mmap, NULL, *size = found.size, access, MAP_SHARED, fd, 0);
    syscall(SYS_close, fd);
    return data == MAP_FAILED ? NULL : data;
}

static void map_shared(struct file *file, const struct answer *answer) {
    if (answer->fds[0] < 0) return;
    file_close(file);
    file->board_size = sizeof *file->board;
    file->board = map(answer->fds[0], PROT_READ | PROT_WRITE, &file->board_size);
    size_t size = 8 * (file->plan.count + 2);
    const void *table = map(answer->fds[2], PROT_READ, &size);
    if (table) file->table = table_of(table, size, file->plan.count);
}

void file_close(struct file *file) {
    let_go(&file->source);
    if (file->board) munmap(file->board, file->board_size);
    if (file->table.size) munmap((void *)file->table.firsts, file->table.size);
    file->board = NULL;
    file->table = (struct table){0};
}

static enum outcome get_plan(struct file *file) {
    uint8_t *room = file->memory ? file->memory + SEGMENT : NULL;
    struct request request = {.key = file->key, .question = PLAN, .version = file->version,
                              .offset = file->wants_table, .most = room ? MOST_SEGMENTS : 0};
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
    map_shared(file, &answer);
    file->source = hold(answer.fds[1]);
    return SERVED;
}

enum outcome file_open(struct file *file) {
    file->source.fd = -1;
    return get_plan(file);
}

static bool has_news(const struct file *file) {
    return file->board && file->board->generation != file->generation;
}

/* A read that goes on inside a large record keeps the plan under which it got the start. */
static void renew_plan(struct file *file, uint64_t offset) {
    if (file->source.fd >= 0 && !seems_held(&file->source)) {
        file->source.fd = -1;
        file->is_outdated = true;
    }
    const struct plan *plan = &file->plan;
    if (!plan->count) return;
    if (offset == file->next && plan->flags[segment_at(plan, offset)] & CONTINUES) return;
    if (file->is_outdated || has_news(file)) get_plan(file);
}

static void note_had(struct file *file, struct range range) {
    file->had.start = file->had.stop ? MIN(file->had.start, range.start) : range.start;
    file->had.stop = MAX(file->had.stop, range.stop);
}

static void note_checked(struct file *file, struct range range) {
    note_had(file, range);
    if (file->board) file->board->bytes_read += range.stop - range.start;
}

static bool read_checked(struct file *file, size_t number) {
    const struct plan *plan = &file->plan;
    size_t size = plan->starts[number + 1] - plan->starts[number];
    long got = syscall(SYS_pread64, file->source.fd, file->memory, size, plan->offsets[number]);
    return got == (long)size && is_segment(plan, number, file->memory);
}

/* A large record can get no stand-in once a part of it is out, so all of it is checked first. */
static bool load_segment(struct file *file, size_t number) {
    const struct plan *plan = &file->plan;
    if (!(plan->flags[number] & CONTINUES))
        for (size_t part = number + 1; part < plan->count && plan->flags[part] & CONTINUES; part++)
            if (!read_checked(file, part)) return false;
    if (!read_checked(file, number)) return false;
    note_checked(file, file->loaded = (struct range){plan->starts[number], plan->starts[number + 1]});
    return true;
}

/* Reads `wanted` straight into `buffer`, and the rest of its first and last records into `memory`.
 * A header alone needs no read: it follows from the length, which a stand-in would have too. */
static bool read_records(struct file *file, size_t number, const struct stretch *stretch,
                         uint8_t *buffer, struct range wanted) {
    struct range all = stretch->range;
    size_t before = wanted.start - all.start, size = wanted.stop - wanted.start;
    size_t after = all.stop - wanted.stop;
    if (before + size <= HEADER) {
        struct header header = header_of(&file->table, stretch->first);
        memcpy(buffer, (uint8_t *)&header + before, size);
        return true;
    }
    struct iovec parts[] = {{file->memory + after, before}, {buffer, size}, {file->memory, after}};
    uint64_t offset = file->plan.offsets[number] + (all.start - file->plan.starts[number]);
    long got = syscall(SYS_preadv, file->source.fd, parts, 3, offset, 0);
    if (got != (long)(all.stop - all.start) || !is_stretch(&file->table, stretch, parts)) {
        memset(buffer, 0, size);
        return false;
    }
    file->loaded = (struct range){wanted.stop, all.stop};
    note_checked(file, all);
    return true;
}

/* Returns false if the source has other bytes. It may move `wanted` on, having filled `buffer`. */
static bool read_source(struct file *file, size_t number, bool is_random, uint8_t *buffer,
                        struct range *wanted) {
    struct stretch stretch = {0};
    bool goes_by_records = is_random || file->size / LARGE_RECORD >= file->table.records;
    if (!goes_by_records || !find_stretch(&file->table, &file->plan, number, *wanted, &stretch))
        return load_segment(file, number);
    struct range part = {wanted->start, MIN(wanted->stop, stretch.range.stop)};
    if (!read_records(file, number, &stretch, buffer, part)) return false;
    file->next = wanted->start = part.stop;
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

/* Gets the start of `wanted` into `memory`, or into `buffer`, and then moves `wanted` on. */
static enum outcome load(struct file *file, uint8_t *buffer, struct range *wanted) {
    uint64_t offset = wanted->start, stop = offset + MIN(SEGMENT, file->size - offset);
    bool is_damaged = false, is_random = file->jumped_to && offset - file->jumped_to < IN_ORDER;
    file->loaded = (struct range){0};
    file->is_exposed = false;
    if (is_random && !file->wants_table && !file->table.size)
        file->wants_table = file->is_outdated = true;
    renew_plan(file, offset);
    if (file->plan.count) {
        size_t number = segment_at(&file->plan, offset);
        stop = file->plan.starts[number + 1];
        if (file->source.fd >= 0 && !(file->plan.flags[number] & ASK_DAEMON)) {
            if (read_source(file, number, is_random, buffer, wanted)) return SERVED;
            /* The descriptor may be stale. Closing it also makes room for the connection. */
            let_go(&file->source);
            is_damaged = file->is_outdated = true;
        }
    }
    if (is_random && file->source.fd < 0) stop = MIN(stop, wanted->stop);
    enum outcome outcome = ask_for(file, file->memory, stop - offset, offset);
    if (outcome == SERVED) note_had(file, file->loaded = (struct range){offset, stop});
    return outcome == UNANSWERED && is_damaged ? FAILED : outcome;
}

ssize_t file_read(struct file *file, uint8_t *buffer, size_t size, uint64_t offset) {
    uint64_t stop = offset < file->size ? offset + MIN(size, file->size - offset) : offset;
    struct range *loaded = &file->loaded, left = {offset, stop};
    enum outcome outcome = SERVED;
    if (offset != file->next) {
        file->jumped_to = offset;
        /* It may be in the middle of a record that `memory` has otherwise. */
        if (file->is_exposed || has_news(file)) *loaded = (struct range){0};
    }
    while (left.start < stop && outcome == SERVED) {
        uint64_t at = left.start;
        uint8_t *place = buffer + (at - offset);
        if (loaded->start <= at && at < loaded->stop) {
            size_t part = MIN(stop, loaded->stop) - at;
            memcpy(place, file->memory + (at - loaded->start), part);
            file->next = left.start += part;
        } else if (file->memory) {
            outcome = load(file, place, &left);
        } else {
            size_t part = MIN(stop - at, SEGMENT);
            if ((outcome = ask_for(file, place, part, at)) == SERVED) left.start += part;
        }
    }
    uint64_t at = left.start;
    if (outcome == UNANSWERED && file->place == IN_MOUNT) { /* then the kernel has to ask */
        long got = syscall(SYS_pread64, file->fd, buffer + (at - offset), stop - at, at);
        at += (uint64_t)MAX(got, 0);
    }
    return at == offset && at < stop ? -1 : (ssize_t)(at - offset);
}
