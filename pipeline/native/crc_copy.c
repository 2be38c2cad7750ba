/*
 * A copy that computes the CRC32C of what it copies. The copy waits for memory and the CRC for arithmetic, so together
 * they take little longer than either. It needs SSE 4.2, and on other CPUs its names stand for None.
 */
#include "native.h"

#ifdef __x86_64__
#include <nmmintrin.h>

#define WITH_CRC __attribute__((target("sse4.2")))
#define LINE_BYTES 64
/* Each CRC instruction must wait for the one before, so a block is summed as several lanes at once. */
#define LANES 4
#define LANE_BYTES 1024
#define BLOCK_BYTES (LANES * LANE_BYTES)

/* after_lane[n][b] is what b, as byte n of a CRC, has become after a lane of zeros. */
static uint32_t after_lane[4][256];

WITH_CRC static void fill_table(void)
{
    for (int place = 0; place < 4; place++)
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint64_t crc = byte << 8 * place;

            /* A CRC is linear, so only the single bits have to be worked out. */
            if (byte & (byte - 1))
                crc = after_lane[place][byte & (byte - 1)] ^ after_lane[place][byte & -byte];
            else
                for (int done = 0; done < LANE_BYTES; done += 8)
                    crc = _mm_crc32_u64(crc, 0);
            after_lane[place][byte] = crc;
        }
}

static uint32_t join_lane(uint32_t crc, uint32_t lane)
{
    for (int place = 0; place < 4; place++)
        lane ^= after_lane[place][crc >> 8 * place & 0xFF];
    return lane;
}

WITH_CRC static inline uint64_t add_word(uint64_t crc, const char *from)
{
    uint64_t word;

    memcpy(&word, from, 8);
    return _mm_crc32_u64(crc, word);
}

static inline void stream_line(char *to, const char *from)
{
    for (int done = 0; done < LINE_BYTES; done += 16)
        _mm_stream_si128((__m128i *)(to + done), _mm_loadu_si128((const __m128i *)(from + done)));
}

WITH_CRC static inline uint32_t copy_block(char *to, const char *from, uint32_t crc, bool streams)
{
    uint64_t lanes[LANES] = {crc};

    for (int done = 0; done < BLOCK_BYTES; done += LINE_BYTES) {
        /* The lanes read ahead of the copy, in an order that the CPU's own prefetching does not follow. */
        _mm_prefetch((const char *)((uintptr_t)from + BLOCK_BYTES + done), _MM_HINT_T0);
        if (streams)
            stream_line(to + done, from + done);
        else
            memcpy(to + done, from + done, LINE_BYTES);
        for (int word = 0; word < LINE_BYTES / LANES; word += 8)
            for (int lane = 0; lane < LANES; lane++)
                lanes[lane] = add_word(lanes[lane], from + lane * LANE_BYTES + done / LANES + word);
    }
    crc = lanes[0];
    for (int lane = 1; lane < LANES; lane++)
        crc = join_lane(crc, lanes[lane]);
    return crc;
}

WITH_CRC static uint32_t copy_plainly(char *to, const char *from, size_t bytes, uint32_t crc)
{
    memcpy(to, from, bytes);
    for (; bytes >= 8; from += 8, bytes -= 8)
        crc = add_word(crc, from);
    while (bytes--)
        crc = _mm_crc32_u8(crc, *from++);
    return crc;
}

WITH_CRC static inline uint32_t copy_with_crc(char *to, const char *from, size_t bytes, uint32_t crc, bool streams)
{
    size_t done = -(uintptr_t)to % LINE_BYTES;

    if (done > bytes)
        done = bytes;
    crc = copy_plainly(to, from, done, ~crc);
    for (; bytes - done >= BLOCK_BYTES; done += BLOCK_BYTES)
        crc = copy_block(to + done, from + done, crc, streams);
    return ~copy_plainly(to + done, from + done, bytes - done, crc);
}

WITH_CRC static uint32_t copy_past_cache(char *to, const char *from, size_t bytes, uint32_t crc)
{
    return copy_with_crc(to, from, bytes, crc, true);
}

WITH_CRC static uint32_t copy_into_cache(char *to, const char *from, size_t bytes, uint32_t crc)
{
    return copy_with_crc(to, from, bytes, crc, false);
}

static PyObject *gather_crc32c(PyObject *module, PyObject *args)
{
    return gather_with(copy_past_cache, args, true);
}

static PyObject *gather_cached_crc32c(PyObject *module, PyObject *args)
{
    return gather_with(copy_into_cache, args, true);
}

static PyMethodDef functions[] = {
    {"gather_crc32c", gather_crc32c, METH_VARARGS, NULL},
    {"gather_cached_crc32c", gather_cached_crc32c, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
#endif

int add_crc_copy(PyObject *module)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("sse4.2")) {
        fill_table();
        return PyModule_AddFunctions(module, functions);
    }
#endif
    if (PyModule_AddObjectRef(module, "gather_crc32c", Py_None) < 0)
        return -1;
    return PyModule_AddObjectRef(module, "gather_cached_crc32c", Py_None);
}
