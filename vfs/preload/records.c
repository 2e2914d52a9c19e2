/* Checks single records against a shard's table. Like a plan, nothing in that table is trusted. */
#include "reader.h"

#include <endian.h>
#include <sys/param.h>

#include "../../index/records/crc32c.h"

void start_checks(void) { start_crc(); }

bool is_segment(const struct plan *plan, size_t number, const uint8_t *data) {
    return crc32c(data, plan->starts[number + 1] - plan->starts[number]) == plan->crcs[number];
}

struct table table_of(const void *data, size_t size, size_t segments) {
    size_t head = 8 * (segments + 1);
    if (size <= head) return (struct table){0};
    struct table table = {size, segments, (size - head) / 8, .firsts = data};
    table.lengths = (const uint32_t *)(table.firsts + segments + 1);
    table.tags = table.lengths + table.records;
    return table;
}

bool find_stretch(const struct table *table, const struct plan *plan, size_t number,
                  struct range wanted, struct stretch *found) {
    if (table->segments != plan->count) return false;
    uint64_t first = table->firsts[number], last = table->firsts[number + 1], size = 0;
    if (first >= last || last > table->records) return false;
    for (size_t record = first; record < last; record++) size += le32toh(table->lengths[record]);
    /* A large record goes on beyond its first segment. */
    uint64_t at = plan->starts[number], end = plan->starts[number + 1];
    if (at + size + OVERHEAD * (last - first) != end) return false;
    for (found->last = first; at < MIN(wanted.stop, end); found->last++) {
        if (at <= wanted.start) found->first = found->last, found->range.start = at;
        at += (uint64_t)le32toh(table->lengths[found->last]) + OVERHEAD;
    }
    found->range.stop = at;
    return true;
}

struct header header_of(const struct table *table, size_t record) {
    struct header header = {.length = table->lengths[record]};
    header.crc = htole32(masked(crc32c((const uint8_t *)&header, 8)));
    return header;
}

/* The CRC of the next bytes of some parts, which are used up as it goes. */
static uint32_t crc_of_next(struct iovec *part, size_t size) {
    uint32_t crc = ~0u;
    for (size_t done; size; size -= done, part++) {
        done = MIN(size, part->iov_len);
        crc = update(crc, part->iov_base, done);
        part->iov_base = (uint8_t *)part->iov_base + done, part->iov_len -= done;
    }
    return ~crc;
}

bool is_stretch(const struct table *table, const struct stretch *stretch, struct iovec *parts) {
    for (size_t record = stretch->first; record < stretch->last; record++) {
        struct header header = header_of(table, record);
        const uint32_t *tag = &table->tags[record];
        if (crc_of_next(parts, HEADER) != crc32c((const uint8_t *)&header, HEADER) ||
            masked(crc_of_next(parts, le32toh(header.length))) != le32toh(*tag) ||
            crc_of_next(parts, sizeof *tag) != crc32c((const uint8_t *)tag, sizeof *tag))
            return false;
    }
    return true;
}
