/* The inner loops of indexing, as a Python module. loops_py.py has the same functions in Python, and
 * documents them.
 *
 * Nothing here keeps state after import, and the GIL is released around the loops.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <endian.h>

#include "crc32c.h"

enum { HEADER = 12, OVERHEAD = 16, KEEP_GIL_BELOW = 16384 };

INLINE int is_header(const uint8_t *p) {
    return !load32(p + 4) && masked(crc32c(p, 8)) == load32(p + 8);
}

static size_t walk_records(const uint8_t *data, size_t size, size_t limit, uint32_t *lengths,
                           uint32_t *tags, size_t *found) {
    size_t at = 0, count = 0;
    while (at < limit && size - at >= OVERHEAD && is_header(data + at)) {
        const uint8_t *payload = data + at + HEADER;
        size_t length = load32(data + at);
        if (length > size - at - OVERHEAD) break;
        if (masked(crc32c(payload, length)) != load32(payload + length)) break;
        memcpy(&lengths[count], data + at, 4); /* stays little-endian */
        memcpy(&tags[count++], payload + length, 4);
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

/* Returns the XOR of the 64-bit words of `data`. The compiler turns this into vector code. */
INLINE uint64_t xor_into(uint8_t *restrict ring, const uint8_t *restrict data, size_t size) {
    uint64_t sum = 0, word, old;
    size_t i = 0;
#pragma GCC unroll 4
    for (; i + 8 <= size; i += 8) {
        memcpy(&word, data + i, 8);
        memcpy(&old, ring + i, 8);
        sum ^= word, old ^= word;
        memcpy(ring + i, &old, 8);
    }
    for (sum = le64toh(sum); i < size; i++) {
        ring[i] ^= data[i];
        sum ^= (uint64_t)data[i] << i % 8 * 8;
    }
    return sum;
}

#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
__attribute__((target_clones("avx2", "default")))
#endif
static uint64_t fold(uint8_t *ring, size_t width, const uint8_t *data, size_t size, size_t at,
                     uint64_t trace) {
    for (size_t done; size; data += done, size -= done, at = 0) {
        done = size < width - at ? size : width - at;
        uint64_t sum = xor_into(ring + at, data, done);
        trace ^= sum << at % 8 * 8 | sum >> (64 - at % 8 * 8) % 64;
        if (at + done == width) trace ^= trace << 13, trace ^= trace >> 7, trace ^= trace << 17;
    }
    return trace;
}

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
    uint32_t *lengths = PyMem_Malloc(most * 8 + 1);
    if (!lengths) {
        PyBuffer_Release(&data);
        return PyErr_NoMemory();
    }
    uint32_t *tags = lengths + most;
    PyThreadState *released = release_for(&data);
    size_t size = walk_records(data.buf, (size_t)data.len, limit < 0 ? 0 : (size_t)limit, lengths,
                               tags, &count);
    finish(released, &data);
    PyObject *result = Py_BuildValue("ny#y#", (Py_ssize_t)size, (char *)lengths,
                                     (Py_ssize_t)count * 4, (char *)tags, (Py_ssize_t)count * 4);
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

static PyObject *py_fold(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer ring, data;
    unsigned long long at, trace = 0;
    if (!PyArg_ParseTuple(args, "w*y*K|K", &ring, &data, &at, &trace)) return NULL;
    PyThreadState *released = release_for(&data);
    size_t width = (size_t)ring.len;
    if (width) trace = fold(ring.buf, width, data.buf, (size_t)data.len, at % width, trace);
    finish(released, &data);
    PyBuffer_Release(&ring);
    return PyLong_FromUnsignedLongLong(trace);
}

static PyMethodDef functions[] = {
    {"crc32c", py_crc32c, METH_VARARGS, NULL},
    {"walk_records", py_walk_records, METH_VARARGS, NULL},
    {"find_header", py_find_header, METH_VARARGS, NULL},
    {"fold", py_fold, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    const char *engine = start_crc();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "CRC_ENGINE", engine) < 0) Py_CLEAR(module);
    return module;
}
