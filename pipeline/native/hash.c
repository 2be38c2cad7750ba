/* The hash of PostgreSQL's hash indexes, which is Bob Jenkins's lookup3. Before 18, no cheaper one is open to SQL. */
#include "native.h"

#include <endian.h>

#define BLOCK_BYTES 12
#define HASH_BYTES 8
#define PAGE_BYTES 8192
/* Each step of the hash waits for the one before, so it is quick only on many inputs at once. */
#define LANES 16
/* Fewer inputs than this are hashed sooner one by one. */
#define FEWEST_LANES 3
#define STEP_BYTES (4 * BLOCK_BYTES)
#define LEAD_BYTES (4 * STEP_BYTES)

typedef const unsigned char *Inputs[LANES];

/* These work on single words and on vectors alike. */
#define ROTATED(value, bits) ((value) << (bits) | (value) >> (32 - (bits)))
#define STIR(rotated, first, second, third, bits) (first = (first - third) ^ rotated(third, bits), third += second)
#define MIX(rotated, a, b, c)                                                                                     \
    (STIR(rotated, a, b, c, 4), STIR(rotated, b, c, a, 6), STIR(rotated, c, a, b, 8), STIR(rotated, a, b, c, 16), \
     STIR(rotated, b, c, a, 19), STIR(rotated, c, a, b, 4))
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
        MIX(ROTATED, a, b, c);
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
        MIX(ROTATED, a, b, c);
    }
    memcpy(last, data, bytes);
    /* PostgreSQL leaves the lowest byte of the last word free. */
    a += word_at(last), b += word_at(last + 4), c += word_at(last + 8) << 8;
    SETTLE(c, b, 14), SETTLE(a, c, 11), SETTLE(b, a, 25), SETTLE(c, b, 16);
    SETTLE(a, c, 4), SETTLE(b, a, 14), SETTLE(c, b, 24);
    hash = htobe64(((uint64_t)b << 32 | c) + 31);
    memcpy(result, &hash, sizeof hash);
}

#ifdef __clang__
#define SHUFFLED(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLED(x, y, ...) __builtin_shuffle(x, y, (VECTOR){__VA_ARGS__})
#endif

typedef uint32_t Four __attribute__((vector_size(16)));

static inline Four four_at(const unsigned char *data)
{
    Four words;

    memcpy(&words, data, sizeof words);
#if __BYTE_ORDER == __BIG_ENDIAN
    words = (Four){le32toh(words[0]), le32toh(words[1]), le32toh(words[2]), le32toh(words[3])};
#endif
    return words;
}

#define VECTOR Four
#define NAMED(name) name##_by_four
#define TARGET
#define LOAD(from, at) four_at((from)[0] + at)
#define PICK SHUFFLED
#ifdef __aarch64__
#include <arm_neon.h>
/* A shift that inserts saves one instruction of three. */
#define ROTATE(value, bits) (Four) vsriq_n_u32((uint32x4_t)((value) << (bits)), (uint32x4_t)(value), 32 - (bits))
#else
#define ROTATE ROTATED
#endif
#include "hash_lanes.h"

#ifdef __x86_64__
#include <immintrin.h>

typedef uint32_t Eight __attribute__((vector_size(32)));

/* A rotation by whole bytes is one shuffle, in place of three instructions. */
WITH_AVX2 static inline Eight rotated_eight(Eight value, int bits)
{
    Eight order = ROTATED(((Eight){0, 1, 2, 3, 0, 1, 2, 3} * 0x04040404 + 0x03020100), bits);

    return bits % 8 ? ROTATED(value, bits) : (Eight)_mm256_shuffle_epi8((__m256i)value, (__m256i)order);
}

#define VECTOR Eight
#define NAMED(name) name##_by_eight
#define TARGET WITH_AVX2
#define LOAD(from, at) \
    (Eight) _mm256_inserti128_si256(_mm256_castsi128_si256((__m128i)four_at((from)[0] + at)), \
                                    (__m128i)four_at((from)[4] + at), 1)
#define LOWER(index) (index + (index & 4))
#define PICK(x, y, i, j, k, l) \
    SHUFFLED(x, y, LOWER(i), LOWER(j), LOWER(k), LOWER(l), LOWER(i) + 4, LOWER(j) + 4, LOWER(k) + 4, LOWER(l) + 4)
#define ROTATE rotated_eight
#include "hash_lanes.h"
#else
#define mix_lanes_by_eight mix_lanes_by_four
#endif

/* Hashes the first `count` inputs, of `unit` bytes each. */
static void hash_lanes(State start, Inputs inputs, size_t count, size_t unit, char *results)
{
    uint32_t words[3][LANES];
    size_t done = count < FEWEST_LANES ? 0 : unit - unit % STEP_BYTES;

    for (size_t lane = 0; lane < LANES; lane++) {
        words[0][lane] = start.a, words[1][lane] = start.b, words[2][lane] = start.c;
        inputs[lane] = inputs[lane < count ? lane : 0];
    }
    (HAS_AVX2 ? mix_lanes_by_eight : mix_lanes_by_four)(words, inputs, done);
    for (size_t lane = 0; lane < count; lane++) {
        State state = {words[0][lane], words[1][lane], words[2][lane]};

        finish(state, inputs[lane] + done, unit - done, results + HASH_BYTES * lane);
    }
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
    else if ((result = PyBytes_FromStringAndSize(NULL, HASH_BYTES * count)) != NULL) {
        const unsigned char *parts = data.buf;
        char *hashes = PyBytes_AsString(result);
        Py_ssize_t unit = data.len / count;
        State start = started(unit, seed);

        for (Py_ssize_t done = 0; done < count; done += LANES) {
            Py_ssize_t lanes = Py_MIN(LANES, count - done);
            Inputs inputs;

            for (Py_ssize_t lane = 0; lane < lanes; lane++)
                inputs[lane] = parts + (done + lane) * unit;
            hash_lanes(start, inputs, lanes, unit, hashes + HASH_BYTES * done);
        }
    }
    PyBuffer_Release(&data);
    return result;
}

/* The pages that wait for all lanes to be taken. Each is read where it lies if it can be, and else from `held`. */
typedef struct {
    State start;
    Inputs inputs;
    unsigned char *held;
    size_t bytes;
    PyObject *hashes;
} Batch;

static int add_to_batch(Batch *batch, const unsigned char *data, size_t bytes)
{
    while (bytes > 0) {
        size_t lane = batch->bytes / PAGE_BYTES, count = Py_MIN(bytes, PAGE_BYTES - batch->bytes % PAGE_BYTES);

        if (count == PAGE_BYTES)
            batch->inputs[lane] = data;
        else {
            memcpy(batch->held + batch->bytes, data, count);
            batch->inputs[lane] = batch->held + lane * PAGE_BYTES;
        }
        data += count, bytes -= count, batch->bytes += count;
        if (batch->bytes == LANES * PAGE_BYTES) {
            Py_ssize_t before = PyByteArray_Size(batch->hashes);

            if (PyByteArray_Resize(batch->hashes, before + LANES * HASH_BYTES) < 0)
                return -1;
            hash_lanes(batch->start, batch->inputs, LANES, PAGE_BYTES, PyByteArray_AsString(batch->hashes) + before);
            batch->bytes = 0;
        }
    }
    return 0;
}

static int add_pieces_to_batch(Batch *batch, PyObject *pieces)
{
    for (size_t lane = 0; lane < LANES; lane++)
        batch->inputs[lane] = batch->held + lane * PAGE_BYTES;
    for (Py_ssize_t index = 0; index < PyList_Size(pieces); index++) {
        Py_buffer piece;
        int outcome;

        if (PyObject_GetBuffer(PyList_GetItem(pieces, index), &piece, PyBUF_SIMPLE) < 0)
            return -1;
        outcome = add_to_batch(batch, piece.buf, piece.len);
        /* The bytes stay where they are, since the list keeps the piece and no Python code runs. */
        PyBuffer_Release(&piece);
        if (outcome < 0)
            return -1;
    }
    for (size_t lane = 0; lane < batch->bytes / PAGE_BYTES; lane++)
        if (batch->inputs[lane] != batch->held + lane * PAGE_BYTES)
            memmove(batch->held + lane * PAGE_BYTES, batch->inputs[lane], PAGE_BYTES);
    return 0;
}

static PyObject *hash_pages(PyObject *module, PyObject *args)
{
    Py_buffer held;
    Py_ssize_t held_bytes;
    PyObject *pieces, *hashes, *result = NULL;
    unsigned long long seed;

    if (!PyArg_ParseTuple(args, "w*nO!KO!", &held, &held_bytes, &PyList_Type, &pieces, &seed, &PyByteArray_Type,
                          &hashes))
        return NULL;
    if (held.len != LANES * PAGE_BYTES || held_bytes < 0 || held_bytes >= held.len)
        PyErr_SetString(PyExc_ValueError, "the held pages do not fit");
    else {
        Batch batch = {.start = started(PAGE_BYTES, seed), .held = held.buf, .bytes = held_bytes, .hashes = hashes};

        if (add_pieces_to_batch(&batch, pieces) == 0)
            result = PyLong_FromSize_t(batch.bytes);
    }
    PyBuffer_Release(&held);
    return result;
}

PyMethodDef hash_functions[] = {
    {"array_hashes", array_hashes, METH_VARARGS, NULL},
    {"hash_pages", hash_pages, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
