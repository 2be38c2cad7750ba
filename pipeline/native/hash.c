/* The hash of PostgreSQL's hash indexes, which is Bob Jenkins's lookup3. Before 18, no cheaper one is open to SQL. */
#include "native.h"

#include <endian.h>
#include <stdint.h>
#include <string.h>

#define BLOCK_BYTES 12

static inline uint32_t rotated(uint32_t value, int bits) { return value << bits | value >> (32 - bits); }

static inline void stir(uint32_t *first, uint32_t second, uint32_t *third, int bits)
{
    *first = (*first - *third) ^ rotated(*third, bits);
    *third += second;
}

static inline void settle(uint32_t *into, uint32_t from, int bits) { *into = (*into ^ from) - rotated(from, bits); }

static inline void mix(uint32_t *a, uint32_t *b, uint32_t *c)
{
    stir(a, *b, c, 4), stir(b, *c, a, 6), stir(c, *a, b, 8);
    stir(a, *b, c, 16), stir(b, *c, a, 19), stir(c, *a, b, 4);
}

static uint64_t hash_of(const unsigned char *data, size_t bytes, uint64_t seed)
{
    uint32_t a = 0x9E3779B9 + (uint32_t)bytes + 3923095, b = a, c = a, words[3];

    if (seed != 0) {
        a += (uint32_t)(seed >> 32), b += (uint32_t)seed;
        mix(&a, &b, &c);
    }
    for (; bytes >= BLOCK_BYTES; bytes -= BLOCK_BYTES, data += BLOCK_BYTES) {
        memcpy(words, data, BLOCK_BYTES);
        a += le32toh(words[0]), b += le32toh(words[1]), c += le32toh(words[2]);
        mix(&a, &b, &c);
    }
    memset(words, 0, BLOCK_BYTES);
    memcpy(words, data, bytes);
    /* PostgreSQL leaves the lowest byte of the last word free. */
    a += le32toh(words[0]), b += le32toh(words[1]), c += le32toh(words[2]) << 8;
    settle(&c, b, 14), settle(&a, c, 11), settle(&b, a, 25), settle(&c, b, 16);
    settle(&a, c, 4), settle(&b, a, 14), settle(&c, b, 24);
    return (uint64_t)b << 32 | c;
}

static PyObject *index_hash(PyObject *module, PyObject *args)
{
    Py_buffer data;
    unsigned long long seed = 0;
    uint64_t hash;

    if (!PyArg_ParseTuple(args, "y*|K", &data, &seed))
        return NULL;
    hash = hash_of(data.buf, data.len, seed);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLongLong(hash);
}

static PyMethodDef functions[] = {
    {"index_hash", index_hash, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int add_hash(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
