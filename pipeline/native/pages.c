/* The checksum of 8 KiB pages. Its 32 lanes are independent, so the compiler turns each row into vector code. */
#include "native.h"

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

WITH_AVX2 static uint32_t fold_avx2(const unsigned char *page) { return fold(page); }

static uint16_t checksum_of(const unsigned char *page, uint32_t block)
{
    return ((HAS_AVX2 ? fold_avx2(page) : fold(page)) ^ block) % 65535 + 1;
}

static bool is_blank(const unsigned char *page) { return page[0] == 0 && memcmp(page, page + 1, PAGE_BYTES - 1) == 0; }

/* If it `needs_proof`, no page is excused: each must have its checksum, or be all zeros. */
static bool is_bad(const unsigned char *page, uint32_t block, uint64_t before_lsn, bool needs_proof)
{
    struct {
        uint32_t lsn_high, lsn_low;
        uint16_t checksum, flags, lower, upper;
    } header;

    memcpy(&header, page, sizeof header);
    /* No checksum is 0. */
    if (needs_proof && header.checksum == 0)
        return !is_blank(page);
    if (!needs_proof && (header.upper == 0 || ((uint64_t)header.lsn_high << 32 | header.lsn_low) >= before_lsn))
        return false;
    return checksum_of(page, block) != header.checksum;
}

static PyObject *first_page(PyObject *args, bool needs_proof)
{
    Py_buffer pages;
    unsigned first_block;
    unsigned long long before_lsn = 0;
    Py_ssize_t index = 0, count;

    if (!PyArg_ParseTuple(args, needs_proof ? "y*I" : "y*IK", &pages, &first_block, &before_lsn))
        return NULL;
    count = pages.len / PAGE_BYTES;
    while (index < count &&
           !is_bad((unsigned char *)pages.buf + index * PAGE_BYTES, first_block + index, before_lsn, needs_proof))
        index++;
    PyBuffer_Release(&pages);
    return PyLong_FromSsize_t(index < count ? index : -1);
}

static PyObject *first_bad_page(PyObject *module, PyObject *args) { return first_page(args, false); }
static PyObject *first_unproved_page(PyObject *module, PyObject *args) { return first_page(args, true); }

PyMethodDef pages_functions[] = {
    {"first_unproved_page", first_unproved_page, METH_VARARGS, NULL},
    {"first_bad_page", first_bad_page, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
