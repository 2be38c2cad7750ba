/* The hash of PostgreSQL's hash indexes, which is Bob Jenkins's lookup3. Before 18, no cheaper one is open to SQL. */
#include "native.h"

#include <endian.h>

#define BLOCK_BYTES 12
/* Each step of the hash waits for the one before, so it is quick only on several inputs at once. */
#define LANES 8

typedef uint32_t Lanes __attribute__((vector_size(LANES * sizeof(uint32_t))));

/* These work on single words and on lanes alike. */
#define ROTATED(value, bits) ((value) << (bits) | (value) >> (32 - (bits)))
#define STIR(first, second, third, bits) (first = (first - third) ^ ROTATED(third, bits), third += second)
#define MIX(a, b, c) \
    (STIR(a, b, c, 4), STIR(b, c, a, 6), STIR(c, a, b, 8), STIR(a, b, c, 16), STIR(b, c, a, 19), STIR(c, a, b, 4))
#define SETTLE(into, from, bits) (into = (into ^ from) - ROTATED(from, bits))

typedef struct {
    uint32_t a, b, c;
} State;

static inline uint32_t word_at(const unsigned char *data)
{
    uint32_t word;

    memcpy(&word, data, sizeof word);
    return le32toh(word);
}

static State started(size_t bytes, uint64_t seed)
{
    uint32_t a = 0x9E3779B9 + (uint32_t)bytes + 3923095, b = a, c = a;

    if (seed != 0) {
        a += (uint32_t)(seed >> 32), b += (uint32_t)seed;
        MIX(a, b, c);
    }
    return (State){a, b, c};
}

/* Takes the rest of the input, and stores the result as SQL gives it for an array of that one value. */
static void finish(State state, const unsigned char *data, size_t bytes, char *result)
{
    uint32_t a = state.a, b = state.b, c = state.c;
    unsigned char last[BLOCK_BYTES] = {0};
    uint64_t hash;

    for (; bytes >= BLOCK_BYTES; bytes -= BLOCK_BYTES, data += BLOCK_BYTES) {
        a += word_at(data), b += word_at(data + 4), c += word_at(data + 8);
        MIX(a, b, c);
    }
    memcpy(last, data, bytes);
    /* PostgreSQL leaves the lowest byte of the last word free. */
    a += word_at(last), b += word_at(last + 4), c += word_at(last + 8) << 8;
    SETTLE(c, b, 14), SETTLE(a, c, 11), SETTLE(b, a, 25), SETTLE(c, b, 16);
    SETTLE(a, c, 4), SETTLE(b, a, 14), SETTLE(c, b, 24);
    hash = htobe64(((uint64_t)b << 32 | c) + 31);
    memcpy(result, &hash, sizeof hash);
}

#define WORDS_AT(data, step)                                                                                        \
    (Lanes){word_at(data),            word_at(data + step),     word_at(data + 2 * step), word_at(data + 3 * step), \
            word_at(data + 4 * step), word_at(data + 5 * step), word_at(data + 6 * step), word_at(data + 7 * step)}

static inline __attribute__((always_inline)) void hash_lanes(State start, const unsigned char *data, size_t unit,
                                                             char *results)
{
    Lanes a = start.a + (Lanes){0}, b = start.b + (Lanes){0}, c = start.c + (Lanes){0};
    size_t done = 0;

    for (; done + BLOCK_BYTES <= unit; done += BLOCK_BYTES) {
        a += WORDS_AT(data + done, unit), b += WORDS_AT(data + done + 4, unit), c += WORDS_AT(data + done + 8, unit);
        MIX(a, b, c);
    }
    for (size_t lane = 0; lane < LANES; lane++)
        finish((State){a[lane], b[lane], c[lane]}, data + lane * unit + done, unit - done, results + 8 * lane);
}

WITH_AVX2 static void hash_lanes_avx2(State start, const unsigned char *data, size_t unit, char *results)
{
    hash_lanes(start, data, unit, results);
}

static PyObject *array_hashes(PyObject *module, PyObject *args)
{
    Py_buffer data;
    Py_ssize_t count;
    unsigned long long seed;
    PyObject *result = NULL;

    if (!PyArg_ParseTuple(args, "y*nK", &data, &count, &seed))
        return NULL;
    if (count <= 0 || count > 1 << 24 || data.len % count != 0)
        PyErr_SetString(PyExc_ValueError, "the data does not divide into so many parts");
    else if ((result = PyBytes_FromStringAndSize(NULL, 8 * count)) != NULL) {
        const unsigned char *parts = data.buf;
        char *hashes = PyBytes_AsString(result);
        Py_ssize_t unit = data.len / count, done = 0;
        State start = started(unit, seed);

        for (; done + LANES <= count; done += LANES)
            if (HAS_AVX2)
                hash_lanes_avx2(start, parts + done * unit, unit, hashes + 8 * done);
            else
                hash_lanes(start, parts + done * unit, unit, hashes + 8 * done);
        for (; done < count; done++)
            finish(start, parts + done * unit, unit, hashes + 8 * done);
    }
    PyBuffer_Release(&data);
    return result;
}

PyMethodDef hash_functions[] = {
    {"array_hashes", array_hashes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
