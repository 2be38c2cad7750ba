/* Follows the chain of records through a WAL segment, as recovery would. pgformats/wal/walk.py says what they mean. */
#include "native.h"

#include <endian.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE_HEADER_BYTES = 24, LONG_HEADER_BYTES = 40 };
enum { CONTINUES = 1, IS_LONG = 2, IS_REMOVABLE = 4, OVERWRITES = 8 };
enum { HEADER_BYTES = 24, XID_AT = 4, PREVIOUS_AT = 8, INFO_AT = 16, MANAGER_AT = 17, CHECKSUM_AT = 20 };
enum { LOG_MANAGER = 0, SWITCH = 0x40, FIRST_PAGE_IMAGE = 0xA0 };
enum { DATABASE_MANAGER = 4, TABLESPACE_MANAGER = 5 };
enum { TRANSACTION_MANAGER = 1, COMMIT = 0x00, ABORT = 0x20, SHORT_DATA = 255 };
/* A header, the two bytes that announce short data, and a time. */
enum { KEPT_BYTES = HEADER_BYTES + 2 + 8 };

/* The first three are how a walk can end. */
typedef enum { RAN_OUT, SWITCHED, INVALID, OVERWRITTEN, FINE } Result;

typedef struct {
    char *bytes;
    size_t used, room;
    bool is_lost;
} List;

typedef struct {
    const unsigned char *data;
    size_t size, page_bytes, offset;
    uint64_t lsn;
    uint32_t least_timeline, timeline;
    /* The record that is being read. */
    unsigned char start[KEPT_BYTES];
    uint32_t crc;
    /* What the walk has found. */
    Py_ssize_t lead_end, end, last, open;
    uint64_t previous_lsn;
    List checksums, commits, others;
} Walk;

static uint64_t number_at(const unsigned char *data, size_t count)
{
    uint64_t number = 0;

    memcpy(&number, data, count);
    return le64toh(number);
}

static void append(List *list, const void *item, size_t count)
{
    if (list->used + count > list->room) {
        char *larger = realloc(list->bytes, 2 * list->room + 4096);

        if (!larger) {
            list->is_lost = true;
            return;
        }
        list->bytes = larger;
        list->room = 2 * list->room + 4096;
    }
    memcpy(list->bytes + list->used, item, count);
    list->used += count;
}

/* Passes a page's header, which must owe the open record that many bytes. */
static Result enter_page(Walk *walk, size_t owed_bytes)
{
    const unsigned char *page = walk->data + walk->offset;
    size_t header_bytes = walk->offset ? PAGE_HEADER_BYTES : LONG_HEADER_BYTES;

    if (walk->size - walk->offset < header_bytes)
        return RAN_OUT;
    unsigned kind = (number_at(page + 2, 2) & ~IS_REMOVABLE) ^ (walk->offset ? 0 : IS_LONG);
    uint32_t timeline = number_at(page + 4, 4);
    bool fits = owed_bytes ? kind == CONTINUES && number_at(page + 16, 4) == owed_bytes : kind == 0;

    if (memcmp(page, walk->data, 2) || number_at(page + 8, 8) != walk->lsn + walk->offset ||
        timeline < walk->least_timeline || timeline > walk->timeline || !(fits || kind == OVERWRITES))
        return INVALID;
    walk->least_timeline = timeline;
    walk->offset += header_bytes;
    return kind == OVERWRITES ? OVERWRITTEN : FINE;
}

/* Passes that many bytes of a record. It keeps the first few, and sums those after the header. */
static Result take(Walk *walk, size_t length)
{
    walk->crc = ~0u;
    for (size_t done = 0; done < length;) {
        size_t count = -walk->offset & (walk->page_bytes - 1);

        if (!count) {
            Result result = enter_page(walk, length - done);

            if (result != FINE)
                return result;
            continue;
        }
        count = Py_MIN(count, length - done);
        if (count > walk->size - walk->offset)
            return RAN_OUT;
        const unsigned char *piece = walk->data + walk->offset;
        size_t of_header = done < HEADER_BYTES ? Py_MIN(count, HEADER_BYTES - done) : 0;

        if (done < KEPT_BYTES)
            memcpy(walk->start + done, piece, Py_MIN(count, KEPT_BYTES - done));
        walk->crc = update_crc32c(walk->crc, piece + of_header, count - of_header);
        walk->offset += count;
        done += count;
    }
    return FINE;
}

static void note_record(Walk *walk, size_t length)
{
    const unsigned char *record = walk->start;
    unsigned manager = record[MANAGER_AT], info = record[INFO_AT];
    bool ends_transaction = manager == TRANSACTION_MANAGER && ((info & 0x70) == COMMIT || (info & 0x70) == ABORT);

    append(&walk->checksums, record + CHECKSUM_AT, 4);
    if (ends_transaction && length >= KEPT_BYTES && record[HEADER_BYTES] == SHORT_DATA) {
        int64_t commit[] = {walk->last, number_at(record + HEADER_BYTES + 2, 8), number_at(record + XID_AT, 4)};

        append(&walk->commits, commit, sizeof commit);
    } else if (manager == TRANSACTION_MANAGER || manager == DATABASE_MANAGER || manager == TABLESPACE_MANAGER ||
               (manager == LOG_MANAGER && info < FIRST_PAGE_IMAGE)) {
        int64_t other[] = {walk->last, walk->offset};

        append(&walk->others, other, sizeof other);
    }
}

static void align(Walk *walk)
{
    walk->offset = Py_MIN(walk->size, (walk->offset + 7) & ~(size_t)7);
    walk->end = walk->offset;
}

/* Passes the first page's header, and the rest of a record that began in an earlier segment. */
static Result take_lead(Walk *walk)
{
    size_t owed_bytes = number_at(walk->data + 2, 2) & CONTINUES ? number_at(walk->data + 16, 4) : 0;
    Result result = enter_page(walk, owed_bytes);

    walk->end = walk->offset;
    if (result == FINE)
        result = take(walk, owed_bytes);
    walk->lead_end = result == OVERWRITTEN ? -1 : (Py_ssize_t)(result == FINE ? walk->offset : walk->size);
    if (result != FINE && result != OVERWRITTEN)
        return result;
    align(walk);
    return FINE;
}

static Result take_record(Walk *walk)
{
    if (!(walk->offset & (walk->page_bytes - 1))) {
        Result result = enter_page(walk, 0);

        if (result == RAN_OUT || result == INVALID)
            return result;
    }
    if (walk->size - walk->offset < 4)
        return RAN_OUT;
    size_t start = walk->offset, length = number_at(walk->data + start, 4);

    if (length < HEADER_BYTES)
        return INVALID;
    Result result = take(walk, length);

    if (result == RAN_OUT)
        walk->open = start;
    if (result != FINE)
        return result;
    uint64_t previous_lsn = number_at(walk->start + PREVIOUS_AT, 8);

    if (~update_crc32c(walk->crc, walk->start, CHECKSUM_AT) != number_at(walk->start + CHECKSUM_AT, 4) ||
        (walk->last >= 0 && previous_lsn != walk->lsn + walk->last))
        return INVALID;
    if (walk->last < 0)
        walk->previous_lsn = previous_lsn;
    walk->last = start;
    note_record(walk, length);
    align(walk);
    return walk->start[MANAGER_AT] == LOG_MANAGER && (walk->start[INFO_AT] & 0xF0) == SWITCH ? SWITCHED : FINE;
}

static PyObject *walk_wal(PyObject *module, PyObject *args)
{
    Walk walk = {.least_timeline = 1, .last = -1, .open = -1};
    Py_buffer data;
    Py_ssize_t page_bytes;
    unsigned long long lsn;
    Result result;
    PyObject *answer = NULL;

    if (!PyArg_ParseTuple(args, "y*IKn", &data, &walk.timeline, &lsn, &page_bytes))
        return NULL;
    if (data.len < LONG_HEADER_BYTES || page_bytes < 1024 || page_bytes & (page_bytes - 1)) {
        PyBuffer_Release(&data);
        return PyErr_Format(PyExc_ValueError, "a walk needs a segment's header, and a page size");
    }
    walk.data = data.buf;
    walk.size = data.len;
    walk.page_bytes = page_bytes;
    walk.lsn = lsn;
    Py_BEGIN_ALLOW_THREADS
    result = take_lead(&walk);
    while (result == FINE || result == OVERWRITTEN)
        result = take_record(&walk);
    Py_END_ALLOW_THREADS
    if (walk.checksums.is_lost || walk.commits.is_lost || walk.others.is_lost)
        PyErr_NoMemory();
    else
        answer = Py_BuildValue("innnnKNNN", result, walk.lead_end, walk.last, walk.end, walk.open,
                               (unsigned long long)walk.previous_lsn,
                               PyBytes_FromStringAndSize(walk.checksums.bytes, walk.checksums.used),
                               PyBytes_FromStringAndSize(walk.commits.bytes, walk.commits.used),
                               PyBytes_FromStringAndSize(walk.others.bytes, walk.others.used));
    free(walk.checksums.bytes);
    free(walk.commits.bytes);
    free(walk.others.bytes);
    PyBuffer_Release(&data);
    return answer;
}

static PyMethodDef functions[] = {
    {"walk_wal", walk_wal, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int add_walk(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
