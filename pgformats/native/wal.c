/* Follows the chain of WAL records, and checks each page and record as recovery would. wal/reader.py drives it. */
#include "native.h"

#include <stdbool.h>
#include <stdlib.h>
#include <structmember.h>

enum { PAGE_HEADER_BYTES = 24, LONG_HEADER_BYTES = 40, USUAL_PAGE_BYTES = 8192, LEAST_SEGMENT_BYTES = 1 << 20 };
enum { FLAGS_AT = 2, TIMELINE_AT = 4, ADDRESS_AT = 8, OWED_AT = 16, SYSTEM_AT = 24, SEGMENT_AT = 32, PAGE_AT = 36 };
enum { CONTINUES = 1, IS_LONG = 2 };
enum { HEADER_BYTES = 24, XID_AT = 4, PREVIOUS_AT = 8, INFO_AT = 16, MANAGER_AT = 17, CHECKSUM_AT = 20 };
enum { START_BYTES = 256, KINDS = 256 * 16, SWITCH_KIND = 4, SHORT_DATA = 255, TIME_AT = HEADER_BYTES + 2 };

/* These three are described in wal/reader.py. */
typedef enum { PASS, KEEP, TIME } Fate;
typedef enum { RAN_OUT, PASSED_REST, OVERWRITTEN, SWITCHED, FAULT, GO_ON } Stop;
typedef enum { IN_RECORD, IN_REST, BETWEEN, ADRIFT } State;

typedef struct {
    unsigned char *bytes;
    size_t used, room;
} List;

typedef struct {
    PyObject_HEAD
    /* What a page must agree with. A zero is not known yet, and is taken from the first page that has it. */
    uint64_t magic, system_id, segment_bytes, page_bytes, least_timeline, most_timeline;
    /* The members, which _native.pyi describes. */
    uint64_t state, lsn, end_lsn, last_lsn, previous_lsn, count, fault_lsn, fault_end_lsn;
    /* The record that is open. Its bytes are held only if they come in several pieces. */
    uint64_t record_lsn, done_bytes, missing_bytes;
    uint32_t crc;
    List held;
    /* What the present call was given, and what it has found. */
    const unsigned char *fates, *overwrite_flags;
    List checksums, commits, kept;
    bool lacks_memory;
} Reader;

static void append(Reader *reader, List *list, const void *item, size_t count)
{
    if (list->used + count >= list->room) {
        size_t room = 2 * list->room + count + 4096;
        unsigned char *larger = realloc(list->bytes, room);

        if (!larger) {
            reader->lacks_memory = true;
            return;
        }
        list->bytes = larger;
        list->room = room;
    }
    memcpy(list->bytes + list->used, item, count);
    list->used += count;
}

static uint64_t round_up(uint64_t lsn, uint64_t power_of_two)
{
    return (lsn + power_of_two - 1) & -power_of_two;
}

static unsigned kind_of(const unsigned char *record)
{
    return record[MANAGER_AT] << 4 | record[INFO_AT] >> 4;
}

/* Reports what is not valid, and goes on at the next page that starts at or after `next_lsn`. */
static Stop fault(Reader *reader, uint64_t lsn, uint64_t count, uint64_t next_lsn)
{
    reader->state = ADRIFT;
    reader->fault_lsn = lsn;
    reader->fault_end_lsn = lsn + count;
    reader->lsn = round_up(next_lsn, reader->page_bytes);
    return FAULT;
}

static void open_record(Reader *reader, State state, uint64_t length)
{
    reader->state = state;
    reader->record_lsn = reader->lsn;
    reader->missing_bytes = length;
    reader->done_bytes = reader->held.used = 0;
    reader->crc = ~0u;
}

static Stop close_record(Reader *reader, Stop stop)
{
    reader->state = BETWEEN;
    reader->end_lsn = reader->lsn = round_up(reader->lsn, 8);
    return stop;
}

static bool is_size(uint64_t size, uint64_t least, uint64_t most)
{
    return size >= least && size <= most && !(size & (size - 1));
}

static bool agrees(uint64_t known, uint64_t found)
{
    return !known || known == found;
}

/* Checks what only a segment's first page has, and takes it over if it is right. */
static bool accept_long_header(Reader *reader, const unsigned char *page)
{
    uint64_t system_id = number_at(page + SYSTEM_AT, 8);
    uint64_t segment_bytes = number_at(page + SEGMENT_AT, 4), page_bytes = number_at(page + PAGE_AT, 4);

    if (!agrees(reader->system_id, system_id) || !agrees(reader->segment_bytes, segment_bytes) ||
        !is_size(page_bytes, 1 << 10, 1 << 16) || !is_size(segment_bytes, page_bytes, 1 << 30) ||
        reader->lsn % segment_bytes)
        return false;
    reader->system_id = system_id;
    reader->segment_bytes = segment_bytes;
    reader->page_bytes = page_bytes;
    return true;
}

static Stop take_page_header(Reader *reader, const unsigned char *page, size_t count)
{
    if (count < PAGE_HEADER_BYTES)
        return RAN_OUT;
    uint64_t magic = number_at(page, 2), flags = number_at(page + FLAGS_AT, 2);
    bool is_long = reader->segment_bytes ? !(reader->lsn & (reader->segment_bytes - 1)) : flags & IS_LONG;

    if (is_long && count < LONG_HEADER_BYTES)
        return RAN_OUT;
    /* The overwrite flag is a version's highest. Any other above IS_LONG is a hint that recovery ignores. */
    uint64_t overwrites = reader->overwrite_flags[magic], hints = (overwrites - 1) & ~(CONTINUES | IS_LONG);
    uint64_t kind = (flags & ~hints) ^ (is_long ? IS_LONG : 0), timeline = number_at(page + TIMELINE_AT, 4);
    uint64_t owed_bytes = kind == CONTINUES ? number_at(page + OWED_AT, 4) : 0;
    bool is_open = reader->state == IN_RECORD || reader->state == IN_REST;
    bool is_valid = overwrites && agrees(reader->magic, magic) && number_at(page + ADDRESS_AT, 8) == reader->lsn &&
                    timeline >= reader->least_timeline && timeline <= reader->most_timeline &&
                    (!kind || kind == overwrites || owed_bytes) && (!is_long || accept_long_header(reader, page));

    /* The open record is the first fault. The page is judged by itself in the next call. */
    if (is_open && !(is_valid && (kind == overwrites || owed_bytes == reader->missing_bytes)))
        return fault(reader, reader->record_lsn, 1, reader->lsn);
    if (!is_valid || (owed_bytes && reader->state == BETWEEN))
        return fault(reader, reader->lsn, reader->page_bytes, reader->lsn + 1);
    reader->magic = magic;
    reader->least_timeline = timeline;
    reader->lsn += is_long ? LONG_HEADER_BYTES : PAGE_HEADER_BYTES;
    if (reader->state == ADRIFT) {
        open_record(reader, IN_REST, owed_bytes);
        reader->end_lsn = reader->lsn;
        reader->last_lsn = 0;
    }
    if (!owed_bytes && reader->state == IN_REST)
        return close_record(reader, kind == overwrites ? OVERWRITTEN : PASSED_REST);
    if (kind == overwrites)
        reader->state = BETWEEN;
    return GO_ON;
}

/* Checks a record whose last byte has just been taken, and does with it what its kind's fate says. */
static Stop finish_record(Reader *reader, const unsigned char *record)
{
    uint64_t previous_lsn = number_at(record + PREVIOUS_AT, 8), length = reader->done_bytes;
    Fate fate = reader->fates[kind_of(record)];

    if (~update_crc32c(reader->crc, record, CHECKSUM_AT) != number_at(record + CHECKSUM_AT, 4) ||
        !agrees(reader->last_lsn, previous_lsn))
        return fault(reader, reader->record_lsn, 1, reader->lsn);
    if (!reader->count++)
        reader->previous_lsn = previous_lsn;
    reader->last_lsn = reader->record_lsn;
    close_record(reader, GO_ON);
    append(reader, &reader->checksums, record + CHECKSUM_AT, 4);
    if (fate == TIME && length >= TIME_AT + 8 && record[HEADER_BYTES] == SHORT_DATA) {
        uint64_t commit[] = {reader->last_lsn, number_at(record + TIME_AT, 8), number_at(record + XID_AT, 4)};

        append(reader, &reader->commits, commit, sizeof commit);
    } else if (fate != PASS) {
        uint64_t place[] = {reader->last_lsn, reader->end_lsn, length};

        append(reader, &reader->kept, place, sizeof place);
        append(reader, &reader->kept, record, length);
    }
    if (kind_of(record) != SWITCH_KIND)
        return GO_ON;
    reader->lsn = round_up(reader->lsn, reader->segment_bytes ? reader->segment_bytes : LEAST_SEGMENT_BYTES);
    return SWITCHED;
}

/* Holds the start of the open record, and the rest too if its kind is wanted. */
static void hold(Reader *reader, const unsigned char *piece, size_t count)
{
    size_t of_start = reader->held.used < START_BYTES ? Py_MIN(count, START_BYTES - reader->held.used) : 0;

    append(reader, &reader->held, piece, of_start);
    if (count > of_start && reader->state == IN_RECORD && !reader->lacks_memory &&
        reader->fates[kind_of(reader->held.bytes)] != PASS)
        append(reader, &reader->held, piece + of_start, count - of_start);
}

/* Takes as much of one record as there is in `piece`, which lies within a page. */
static Stop take_record(Reader *reader, const unsigned char *piece, size_t count)
{
    if (reader->state == BETWEEN) {
        if (count < 4)
            return RAN_OUT;
        open_record(reader, IN_RECORD, number_at(piece, 4));
        if (reader->missing_bytes < HEADER_BYTES)
            return fault(reader, reader->lsn, 1, reader->lsn);
    }
    count = Py_MIN(count, reader->missing_bytes);
    size_t of_header = reader->done_bytes < HEADER_BYTES ? Py_MIN(count, HEADER_BYTES - reader->done_bytes) : 0;

    reader->crc = update_crc32c(reader->crc, piece + of_header, count - of_header);
    reader->lsn += count;
    reader->done_bytes += count;
    reader->missing_bytes -= count;
    if (reader->missing_bytes || reader->done_bytes > count || reader->state == IN_REST) {
        hold(reader, piece, count);
        piece = reader->held.bytes;
    }
    if (reader->missing_bytes || reader->lacks_memory)
        return GO_ON;
    return reader->state == IN_REST ? close_record(reader, PASSED_REST) : finish_record(reader, piece);
}

static Stop take(Reader *reader, const unsigned char *data, size_t size, uint64_t data_lsn)
{
    Stop stop = GO_ON;

    while (stop == GO_ON) {
        uint64_t offset = reader->lsn - data_lsn, page_left = -reader->lsn & (reader->page_bytes - 1);

        if (offset >= size || reader->lacks_memory)
            return RAN_OUT;
        stop = page_left ? take_record(reader, data + offset, Py_MIN(page_left, size - offset))
                         : take_page_header(reader, data + offset, size - offset);
    }
    return stop;
}

static PyObject *emptied(List *list)
{
    size_t used = list->used;

    list->used = 0;
    return PyBytes_FromStringAndSize((char *)list->bytes, used);
}

static PyObject *reader_read(PyObject *self, PyObject *args)
{
    Reader *reader = (Reader *)self;
    Py_buffer data;
    Py_ssize_t kinds, magics;
    unsigned long long data_lsn;
    Stop stop;

    if (!PyArg_ParseTuple(args, "y*Ky#y#", &data, &data_lsn, &reader->fates, &kinds, &reader->overwrite_flags, &magics))
        return NULL;
    if (kinds != KINDS || magics != 1 << 16) {
        PyBuffer_Release(&data);
        return PyErr_Format(PyExc_ValueError, "a reader needs a fate for each kind, and a flag for each magic");
    }
    Py_BEGIN_ALLOW_THREADS
    stop = take(reader, data.buf, data.len, data_lsn);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    if (reader->lacks_memory)
        return PyErr_NoMemory();
    return Py_BuildValue("iNNN", stop, emptied(&reader->checksums), emptied(&reader->commits), emptied(&reader->kept));
}

static PyObject *reader_part(PyObject *self, PyObject *unused)
{
    Reader *reader = (Reader *)self;
    PyObject *start = PyBytes_FromStringAndSize((char *)reader->held.bytes, Py_MIN(reader->held.used, START_BYTES));

    return Py_BuildValue("KKNIK", (unsigned long long)reader->record_lsn, (unsigned long long)reader->missing_bytes,
                         start, ~reader->crc, (unsigned long long)reader->done_bytes);
}

static PyObject *reader_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    unsigned long long lsn, timeline, segment_bytes;
    Reader *reader;

    if (!PyArg_ParseTuple(args, "KKK", &lsn, &timeline, &segment_bytes))
        return NULL;
    if (!(reader = (Reader *)PyType_GenericAlloc(type, 0)))
        return NULL;
    reader->state = ADRIFT;
    reader->segment_bytes = segment_bytes;
    reader->page_bytes = segment_bytes ? Py_MIN(segment_bytes, USUAL_PAGE_BYTES) : USUAL_PAGE_BYTES;
    reader->lsn = round_up(lsn, reader->page_bytes);
    reader->least_timeline = 1;
    reader->most_timeline = timeline;
    return (PyObject *)reader;
}

static void reader_free(PyObject *self)
{
    Reader *reader = (Reader *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);

    free(reader->held.bytes);
    free(reader->checksums.bytes);
    free(reader->commits.bytes);
    free(reader->kept.bytes);
    PyObject_Free(self);
    Py_DECREF(type);
}

#define MEMBER(name) {#name, T_ULONGLONG, offsetof(Reader, name), READONLY, NULL}

static PyMemberDef members[] = {
    MEMBER(state), MEMBER(lsn),       MEMBER(end_lsn),       MEMBER(last_lsn),  MEMBER(previous_lsn),
    MEMBER(count), MEMBER(fault_lsn), MEMBER(fault_end_lsn), MEMBER(system_id), {NULL},
};
static PyMethodDef methods[] = {
    {"read", reader_read, METH_VARARGS, NULL},
    {"part", reader_part, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot slots[] = {
    {Py_tp_new, reader_new}, {Py_tp_dealloc, reader_free}, {Py_tp_members, members}, {Py_tp_methods, methods}, {0},
};
static PyType_Spec spec = {"bbpipe.pgformats._native.WalLoop", sizeof(Reader), 0, Py_TPFLAGS_DEFAULT, slots};

int add_wal(PyObject *module)
{
    PyObject *type = PyType_FromSpec(&spec);
    int result = type ? PyModule_AddObjectRef(module, "WalLoop", type) : -1;

    Py_XDECREF(type);
    prepare_crc32c();
    return result;
}
