/* The inner loops of indexing. loops_py.py has those over records in Python, and documents them.
 *
 * Nothing here keeps state after import, and the GIL is released around any long loop.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>

enum { HEADER = 12, OVERHEAD = 16, LANE = 256, KEEP_GIL_BELOW = 16384 };

#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t load32(const uint8_t *p) {
    return p[0] | (uint32_t)p[1] << 8 | (uint32_t)p[2] << 16 | (uint32_t)p[3] << 24;
}

INLINE uint64_t load64(const uint8_t *p) { return load32(p) | (uint64_t)load32(p + 4) << 32; }

/* CRC-32C. Each `update` function works on the raw register, with no inversion before or after. */

static uint32_t slices[8][256];     /* the effect of a byte that has 0 to 7 more after it */
static uint32_t lane_shift[4][256]; /* the effect of LANE zero bytes on each register byte */

static uint32_t update_portable(uint32_t crc, const uint8_t *p, size_t n) {
    for (; n >= 8; p += 8, n -= 8) {
        uint64_t word = load64(p) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= slices[7 - i][(uint8_t)(word >> 8 * i)];
    }
    while (n--) crc = slices[0][(uint8_t)(crc ^ *p++)] ^ crc >> 8;
    return crc;
}

static void fill_tables(void) {
    static const uint8_t zeros[LANE];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int slice = 0; slice < 8; slice++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
            slices[slice][byte] = crc;
        }
    }
    for (uint32_t byte = 0; byte < 256; byte++)
        for (int i = 0; i < 4; i++) lane_shift[i][byte] = update_portable(byte << 8 * i, zeros, LANE);
}

#if defined(__x86_64__)
#include <nmmintrin.h>
#define HARDWARE "sse4.2"
#define HARDWARE_TARGET __attribute__((target("sse4.2")))
#define HARDWARE_PRESENT __builtin_cpu_supports("sse4.2")
#define STEP8(crc, word) _mm_crc32_u64(crc, word)
#define STEP1(crc, byte) _mm_crc32_u8((uint32_t)(crc), byte)
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define HARDWARE "armv8"
#define HARDWARE_PRESENT (getauxval(AT_HWCAP) & HWCAP_CRC32)
#ifdef __clang__
#define HARDWARE_TARGET __attribute__((target("crc")))
#define STEP8(crc, word) __builtin_arm_crc32cd((uint32_t)(crc), word)
#define STEP1(crc, byte) __builtin_arm_crc32cb((uint32_t)(crc), byte)
#else
#define HARDWARE_TARGET __attribute__((target("+crc")))
#define STEP8(crc, word) __builtin_aarch64_crc32cx((uint32_t)(crc), word)
#define STEP1(crc, byte) __builtin_aarch64_crc32cb((uint32_t)(crc), byte)
#endif
#endif

#ifdef HARDWARE
INLINE uint32_t past_lane(uint64_t crc) {
    return lane_shift[0][(uint8_t)crc] ^ lane_shift[1][(uint8_t)(crc >> 8)] ^
           lane_shift[2][(uint8_t)(crc >> 16)] ^ lane_shift[3][(uint8_t)(crc >> 24)];
}

/* The instruction takes three cycles but can start every cycle, so three lanes run abreast. */
HARDWARE_TARGET static uint32_t update_hardware(uint32_t start, const uint8_t *p, size_t n) {
    uint64_t crc = start;
    for (; n >= 3 * LANE; p += 3 * LANE, n -= 3 * LANE) {
        uint64_t first = 0, second = 0, third = 0;
        for (size_t i = 0; i < LANE; i += 8) {
            first = STEP8(first, load64(p + i));
            second = STEP8(second, load64(p + LANE + i));
            third = STEP8(third, load64(p + 2 * LANE + i));
        }
        crc = past_lane(past_lane(past_lane(crc) ^ first) ^ second) ^ third;
    }
    if (n < 8) {
        while (n--) crc = STEP1(crc, *p++);
        return (uint32_t)crc;
    }
    /* The odd bytes go first, as one word with leading zeros: a loop over them would mispredict. */
    size_t odd_bits = n % 8 * 8;
    crc = STEP8(0, (load64(p) ^ crc) << 1 << (63 - odd_bits)) ^ crc >> odd_bits;
    for (p += n % 8; n >= 8; p += 8, n -= 8) crc = STEP8(crc, load64(p));
    return (uint32_t)crc;
}
#endif

static uint32_t (*update)(uint32_t, const uint8_t *, size_t) = update_portable;

INLINE uint32_t masked(const uint8_t *p, size_t n) {
    uint32_t crc = ~update(~0u, p, n);
    return (crc >> 15 | crc << 17) + 0xA282EAD8u;
}

/* Framing */

INLINE int is_header(const uint8_t *p) { return !load32(p + 4) && masked(p, 8) == load32(p + 8); }

static size_t walk_records(const uint8_t *data, size_t size, size_t limit, uint32_t *lengths,
                           uint8_t *tags, size_t *found) {
    size_t at = 0, count = 0;
    while (at < limit && size - at >= OVERHEAD && is_header(data + at)) {
        const uint8_t *payload = data + at + HEADER;
        size_t length = load32(data + at);
        if (length > size - at - OVERHEAD) break;
        if (masked(payload, length) != load32(payload + length)) break;
        memcpy(&lengths[count], data + at, 4); /* stays little-endian */
        tags[count++] = payload[length];
        at += length + OVERHEAD;
    }
    *found = count;
    return at;
}

/* Bytes 4 to 7 of a header are zero and its twelve bytes are not all zero. So of the 64 headers
 * that might start in a block, none does if it has no zero pair, or nothing but zeros. The
 * compiler turns this into vector code. */
enum { BLOCK = 64, REACH = BLOCK + 16 };

INLINE int worth_a_look(const uint8_t *p) {
    uint16_t zero_pairs = 0, bits = 0;
    for (size_t i = 0; i < REACH; i += 2) {
        uint16_t pair;
        memcpy(&pair, p + i, 2);
        zero_pairs |= -(uint16_t)(pair == 0);
        bits |= pair;
    }
    return zero_pairs && bits;
}

static Py_ssize_t first_header(const uint8_t *data, size_t size) {
    for (size_t block = 0; block + HEADER <= size; block += BLOCK) {
        if (size - block >= REACH && !worth_a_look(data + block)) continue;
        for (size_t at = block; at < block + BLOCK && at + HEADER <= size; at++)
            if (is_header(data + at)) return (Py_ssize_t)at;
    }
    return -1;
}

/* Attributes */

enum { STAT_SIZE = 8 * sizeof(uint64_t) };

/* Times before 1970 or after 2554 don't fit. */
INLINE int nanoseconds(struct timespec time, uint64_t *result) {
    return !__builtin_mul_overflow(time.tv_sec, 1000000000, result) &&
           !__builtin_add_overflow(*result, time.tv_nsec, result);
}

static int lstat_into(int folder, const char *name, char *out) {
    struct stat st;
    uint64_t mtime, atime, ctime;
    if (fstatat(folder, name, &st, AT_SYMLINK_NOFOLLOW) || !nanoseconds(st.st_mtim, &mtime) ||
        !nanoseconds(st.st_atim, &atime) || !nanoseconds(st.st_ctim, &ctime))
        return 0;
    uint64_t fields[] = {st.st_size, mtime, st.st_ino, st.st_mode, st.st_uid, st.st_gid, atime, ctime};
    memcpy(out, fields, STAT_SIZE);
    return 1;
}

/* The Python interface */

INLINE PyThreadState *release_for(const Py_buffer *data) {
    return data->len < KEEP_GIL_BELOW ? NULL : PyEval_SaveThread();
}

INLINE void finish(PyThreadState *released, Py_buffer *data) {
    if (released) PyEval_RestoreThread(released);
    PyBuffer_Release(data);
}

static PyObject *py_crc32c(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    unsigned int crc = 0;
    if (!PyArg_ParseTuple(args, "y*|I", &data, &crc)) return NULL;
    PyThreadState *released = release_for(&data);
    crc = ~update(~crc, data.buf, (size_t)data.len);
    finish(released, &data);
    return PyLong_FromUnsignedLong(crc);
}

static PyObject *py_walk_records(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    Py_ssize_t limit;
    if (!PyArg_ParseTuple(args, "y*n", &data, &limit)) return NULL;
    size_t most = (size_t)data.len / OVERHEAD, count;
    uint32_t *lengths = PyMem_Malloc(most * 5 + 1);
    if (!lengths) {
        PyBuffer_Release(&data);
        return PyErr_NoMemory();
    }
    uint8_t *tags = (uint8_t *)(lengths + most);
    PyThreadState *released = release_for(&data);
    size_t size = walk_records(data.buf, (size_t)data.len, limit < 0 ? 0 : (size_t)limit, lengths,
                               tags, &count);
    finish(released, &data);
    PyObject *result = Py_BuildValue("ny#y#", (Py_ssize_t)size, (char *)lengths,
                                     (Py_ssize_t)count * 4, (char *)tags, (Py_ssize_t)count);
    PyMem_Free(lengths);
    return result;
}

static PyObject *py_find_header(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    PyThreadState *released = release_for(&data);
    Py_ssize_t at = first_header(data.buf, (size_t)data.len);
    finish(released, &data);
    return PyLong_FromSsize_t(at);
}

/* Given a folder's descriptor and names that are joined by NULs, returns the fields of a `Stat`
 * for each name, as u64s. See `_lstat_many` in sources/listing.py. */
static PyObject *py_lstat_all(PyObject *Py_UNUSED(module), PyObject *args) {
    int folder;
    PyObject *names;
    if (!PyArg_ParseTuple(args, "iS", &folder, &names)) return NULL;
    const char *name = PyBytes_AS_STRING(names); /* bytes always have a NUL after their end */
    Py_ssize_t count = 1;
    for (Py_ssize_t at = 0; at < PyBytes_GET_SIZE(names); at++) count += !name[at];
    PyObject *result = PyBytes_FromStringAndSize(NULL, count * STAT_SIZE);
    if (!result) return NULL;
    char *out = PyBytes_AS_STRING(result);
    PyThreadState *released = PyEval_SaveThread();
    for (; count--; name += strlen(name) + 1, out += STAT_SIZE)
        if (!lstat_into(folder, name, out)) memset(out, 0, STAT_SIZE);
    PyEval_RestoreThread(released);
    return result;
}

static PyMethodDef functions[] = {
    {"crc32c", py_crc32c, METH_VARARGS, NULL},
    {"walk_records", py_walk_records, METH_VARARGS, NULL},
    {"find_header", py_find_header, METH_VARARGS, NULL},
    {"lstat_all", py_lstat_all, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    const char *engine = "software";
    fill_tables();
#ifdef HARDWARE
    const char *mode = getenv("CRC32C_SW_MODE"); /* the switch that the crc32c package obeys */
    if (HARDWARE_PRESENT && !(mode && !strcmp(mode, "force"))) {
        update = update_hardware;
        engine = HARDWARE;
    }
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "CRC_ENGINE", engine) < 0) Py_CLEAR(module);
    return module;
}
