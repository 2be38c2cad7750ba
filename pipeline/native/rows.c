/* Searches and rebuilds the hash table of a PathMap. path_map.py describes its rows, and makes every change to them. */
#include "native.h"

#define REMOVED 0

struct __attribute__((packed)) head {
    uint32_t folder, hash, number;
    uint8_t name_bytes;
    uint16_t value_bytes;
};

/* The slots are an array of 32-bit or 64-bit offsets. Their number is a power of two, and at least one is 0. */
static size_t offset_in(const Py_buffer *slots, size_t slot)
{
    return slots->itemsize == 4 ? ((const uint32_t *)slots->buf)[slot] : ((const uint64_t *)slots->buf)[slot];
}

static size_t mask_of(const Py_buffer *slots)
{
    return slots->len / slots->itemsize - 1;
}

static const struct head *row_at(const Py_buffer *rows, size_t offset)
{
    return (const struct head *)((const char *)rows->buf + offset);
}

/* Returns 1 if the row has that path, 0 if it has another, and -1 for an error. */
static int has_path(const struct head *row, PyObject *folders, const char *path, Py_ssize_t path_bytes)
{
    PyObject *item = PyList_GetItem(folders, row->folder);
    char *folder;
    Py_ssize_t folder_bytes;

    if (item == NULL || PyBytes_AsStringAndSize(item, &folder, &folder_bytes) < 0)
        return -1;
    return folder_bytes + row->name_bytes == path_bytes && memcmp(folder, path, folder_bytes) == 0 &&
           memcmp(row + 1, path + folder_bytes, row->name_bytes) == 0;
}

static PyObject *search(const Py_buffer *rows, const Py_buffer *slots, PyObject *folders, const char *path,
                        Py_ssize_t path_bytes, uint32_t hash)
{
    size_t mask = mask_of(slots), slot, offset;

    for (slot = hash & mask; (offset = offset_in(slots, slot)) != 0; slot = (slot + 1) & mask) {
        const struct head *row = row_at(rows, offset);
        size_t start = offset + sizeof *row + row->name_bytes;
        int found = row->hash == hash && row->folder != REMOVED ? has_path(row, folders, path, path_bytes) : 0;

        if (found)
            return found < 0 ? NULL : Py_BuildValue("nInn", slot, row->number, start, start + row->value_bytes);
    }
    return Py_BuildValue("niii", slot, -1, 0, 0);
}

static PyObject *find_row(PyObject *module, PyObject *args)
{
    Py_buffer rows, slots;
    PyObject *folders, *result;
    const char *path;
    Py_ssize_t path_bytes;
    uint32_t hash;

    if (!PyArg_ParseTuple(args, "y*y*O!y#I", &rows, &slots, &PyList_Type, &folders, &path, &path_bytes, &hash))
        return NULL;
    result = search(&rows, &slots, folders, path, path_bytes, hash);
    PyBuffer_Release(&rows);
    PyBuffer_Release(&slots);
    return result;
}

static PyObject *rehash_rows(PyObject *module, PyObject *args)
{
    Py_buffer rows, old, new;

    if (!PyArg_ParseTuple(args, "y*y*w*", &rows, &old, &new))
        return NULL;
    for (size_t from = 0, last = mask_of(&old), mask = mask_of(&new); from <= last; from++) {
        size_t offset = offset_in(&old, from), to;

        if (offset == 0)
            continue;
        to = row_at(&rows, offset)->hash & mask;
        while (offset_in(&new, to) != 0)
            to = (to + 1) & mask;
        memcpy((char *)new.buf + to * new.itemsize, (char *)old.buf + from * old.itemsize, old.itemsize);
    }
    PyBuffer_Release(&rows);
    PyBuffer_Release(&old);
    PyBuffer_Release(&new);
    Py_RETURN_NONE;
}

PyMethodDef rows_functions[] = {
    {"find_row", find_row, METH_VARARGS, NULL},
    {"rehash_rows", rehash_rows, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
