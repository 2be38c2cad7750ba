/* The checksum of 8 KiB pages. Its 32 lanes are independent, so the compiler turns each row into vector code. */
#include "native.h"

#include <stdint.h>
#include <string.h>

#define PAGE_BYTES 8192
#define LANES 32
#define ROWS (PAGE_BYTES / (LANES * sizeof(uint32_t)))

static const uint32_t seeds[LANES] = {
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
};

/* One vector for a whole row would not fit a register, and the compiler would keep it in memory. */
typedef uint32_t Part __attribute__((vector_size(32)));
#define PARTS (LANES * sizeof(uint32_t) / sizeof(Part))

#define MIX(lanes, words) ((lanes) ^= (words), (lanes) = (lanes) * 16777619 ^ (lanes) >> 17)

static inline __attribute__((always_inline)) uint32_t fold(const unsigned char *page)
{
    Part lanes[PARTS], words, all = {0};
    uint32_t result = 0;

    for (size_t part = 0; part < PARTS; part++) {
        memcpy(&lanes[part], (const char *)seeds + part * sizeof(Part), sizeof(Part));
        memcpy(&words, page + part * sizeof(Part), sizeof(Part));
        if (part == 0)
            memset((char *)&words + 8, 0, 2); /* The stored checksum counts as zero. */
        MIX(lanes[part], words);
    }
    for (size_t row = 1; row < ROWS; row++)
        for (size_t part = 0; part < PARTS; part++) {
            memcpy(&words, page + (row * PARTS + part) * sizeof(Part), sizeof(Part));
            MIX(lanes[part], words);
        }
    for (size_t part = 0; part < PARTS; part++) {
        MIX(lanes[part], 0);
        MIX(lanes[part], 0);
        all ^= lanes[part];
    }
    for (size_t lane = 0; lane < LANES / PARTS; lane++)
        result ^= all[lane];
    return result;
}

static uint32_t fold_plain(const unsigned char *page) { return fold(page); }
#ifdef __x86_64__
__attribute__((target("avx2"))) static uint32_t fold_avx2(const unsigned char *page) { return fold(page); }
#endif
static uint32_t (*fold_fastest)(const unsigned char *page) = fold_plain;

static uint16_t checksum_of(const unsigned char *page, uint32_t block) { return (fold_fastest(page) ^ block) % 65535 + 1; }

static int is_bad(const unsigned char *page, uint32_t block, uint64_t before_lsn)
{
    struct {
        uint32_t lsn_high, lsn_low;
        uint16_t checksum, flags, lower, upper;
    } header;

    memcpy(&header, page, sizeof header);
    if (header.upper == 0 || ((uint64_t)header.lsn_high << 32 | header.lsn_low) >= before_lsn)
        return 0;
    return checksum_of(page, block) != header.checksum;
}

static PyObject *first_bad_page(PyObject *module, PyObject *args)
{
    Py_buffer pages;
    unsigned first_block;
    unsigned long long before_lsn;
    Py_ssize_t index = 0, count;

    if (!PyArg_ParseTuple(args, "y*IK", &pages, &first_block, &before_lsn))
        return NULL;
    count = pages.len / PAGE_BYTES;
    while (index < count && !is_bad((unsigned char *)pages.buf + index * PAGE_BYTES, first_block + index, before_lsn))
        index++;
    PyBuffer_Release(&pages);
    return PyLong_FromSsize_t(index < count ? index : -1);
}

static int is_blank(const unsigned char *page) { return page[0] == 0 && memcmp(page, page + 1, PAGE_BYTES - 1) == 0; }

static PyObject *first_unproved_page(PyObject *module, PyObject *args)
{
    Py_buffer pages;
    unsigned first_block;
    Py_ssize_t index, count;

    if (!PyArg_ParseTuple(args, "y*I", &pages, &first_block))
        return NULL;
    count = pages.len / PAGE_BYTES;
    for (index = 0; index < count; index++) {
        const unsigned char *page = (unsigned char *)pages.buf + index * PAGE_BYTES;
        uint16_t stored;

        /* No checksum is 0. */
        memcpy(&stored, page + 8, sizeof stored);
        if (stored ? checksum_of(page, first_block + index) != stored : !is_blank(page))
            break;
    }
    PyBuffer_Release(&pages);
    return PyLong_FromSsize_t(index < count ? index : -1);
}

static PyMethodDef functions[] = {
    {"first_unproved_page", first_unproved_page, METH_VARARGS, NULL},
    {"first_bad_page", first_bad_page, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int add_pages(PyObject *module)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        fold_fastest = fold_avx2;
#endif
    return PyModule_AddFunctions(module, functions);
}
