/* The checksums of WAL records. A page can have hundreds, which is too many for Python. */
#include "native.h"

#include <endian.h>
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <nmmintrin.h>
#endif

#define HEADER_BYTES 24
#define MANAGER_AT 17
#define CHECKSUM_AT 20
#define DATABASE_MANAGER 4

/* tables[n][b] is the CRC32C of byte b and n zeros, so that eight look-ups take in a word. */
static uint32_t tables[8][256];

static uint32_t update_by_table(uint32_t crc, const unsigned char *data, size_t count)
{
    for (; count >= 8; data += 8, count -= 8) {
        uint64_t word;

        memcpy(&word, data, 8);
        word = le64toh(word) ^ crc;
        crc = 0;
        for (int byte = 0; byte < 8; byte++)
            crc ^= tables[7 - byte][word >> 8 * byte & 0xFF];
    }
    while (count--)
        crc = tables[0][(crc ^ *data++) & 0xFF] ^ crc >> 8;
    return crc;
}

#ifdef __x86_64__
__attribute__((target("sse4.2"))) static uint32_t update_by_cpu(uint32_t crc, const unsigned char *data, size_t count)
{
    for (; count >= 8; data += 8, count -= 8) {
        uint64_t word;

        memcpy(&word, data, 8);
        crc = _mm_crc32_u64(crc, word);
    }
    while (count--)
        crc = _mm_crc32_u8(crc, *data++);
    return crc;
}
#endif

uint32_t (*update_crc32c)(uint32_t crc, const unsigned char *data, size_t count) = update_by_table;

static uint32_t number_at(const unsigned char *data)
{
    uint32_t number;

    memcpy(&number, data, 4);
    return le32toh(number);
}

static PyObject *skip_wal_records(PyObject *module, PyObject *args)
{
    Py_buffer page;
    Py_ssize_t offset;

    if (!PyArg_ParseTuple(args, "y*n", &page, &offset))
        return NULL;
    while (offset >= 0 && offset <= page.len - HEADER_BYTES) {
        const unsigned char *record = (unsigned char *)page.buf + offset;
        size_t length = number_at(record);

        if (length <= HEADER_BYTES || length > (size_t)(page.len - offset) ||
            record[MANAGER_AT] == DATABASE_MANAGER ||
            ~update_crc32c(update_crc32c(~0u, record + HEADER_BYTES, length - HEADER_BYTES), record, CHECKSUM_AT) !=
                number_at(record + CHECKSUM_AT))
            break;
        offset += (length + 7) & ~(size_t)7;
    }
    PyBuffer_Release(&page);
    return PyLong_FromSsize_t(offset);
}

static PyMethodDef functions[] = {
    {"skip_wal_records", skip_wal_records, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int add_records(PyObject *module)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;

        for (int bit = 0; bit < 64; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
            if (bit % 8 == 7)
                tables[bit / 8][byte] = crc;
        }
    }
#ifdef __x86_64__
    if (__builtin_cpu_supports("sse4.2"))
        update_crc32c = update_by_cpu;
#endif
    return PyModule_AddFunctions(module, functions);
}
