/* Copying into ring memory, mapping it, and tuning the allocator. */
#include "native.h"

#include <malloc.h>
#include <sys/mman.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define LINE_BYTES 64
#define STREAM_MIN_BYTES 16384

/* An ordinary store first fetches the line that it replaces. These go past the cache, at twice the speed. */
static uint32_t stream(char *to, const char *from, size_t bytes, uint32_t state)
{
#ifdef __SSE2__
    if (bytes >= STREAM_MIN_BYTES) {
        size_t head = -(uintptr_t)to % LINE_BYTES;

        memcpy(to, from, head);
        for (to += head, from += head, bytes -= head; bytes >= LINE_BYTES; bytes -= LINE_BYTES)
            for (int part = 0; part < 4; part++, to += 16, from += 16)
                _mm_stream_si128((__m128i *)to, _mm_loadu_si128((const __m128i *)from));
    }
#endif
    memcpy(to, from, bytes);
    return state;
}

/* Copies pieces to the area from `used` on, and gives a new list of those that did not fit, or NULL for an error. */
static PyObject *gather_pieces(Py_buffer *area, Py_ssize_t *used, PyObject *pieces, copier copy, uint32_t *state)
{
    Py_buffer piece;
    Py_ssize_t index = 0;
    PyObject *rest = NULL;

    if (*used < 0 || *used > area->len)
        PyErr_SetString(PyExc_ValueError, "the position is outside the area");
    for (; !PyErr_Occurred() && index < PyList_Size(pieces); index++) {
        PyObject *item = PyList_GetItem(pieces, index);
        Py_ssize_t length, count;

        if (PyObject_GetBuffer(item, &piece, PyBUF_SIMPLE) < 0)
            break;
        length = piece.len;
        count = length < area->len - *used ? length : area->len - *used;
        *state = copy((char *)area->buf + *used, piece.buf, count, *state);
        PyBuffer_Release(&piece);
        *used += count;
        if (count < length) {
            PyObject *tail = PySequence_GetSlice(item, count, length);

            if (tail && (rest = PyList_GetSlice(pieces, index, PY_SSIZE_T_MAX)))
                PyList_SetItem(rest, 0, tail);
            else
                Py_XDECREF(tail);
            break;
        }
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
    if (PyErr_Occurred())
        return NULL;
    return rest ? rest : PyList_New(0);
}

static uint32_t copy_into_cache(char *to, const char *from, size_t bytes, uint32_t state)
{
    memcpy(to, from, bytes);
    return state;
}

PyObject *gather_with(copier copy, PyObject *args, bool has_state)
{
    Py_buffer area;
    Py_ssize_t used;
    PyObject *pieces, *rest;
    uint32_t state = 0;

    if (!PyArg_ParseTuple(args, has_state ? "w*nO!I" : "w*nO!", &area, &used, &PyList_Type, &pieces, &state))
        return NULL;
    rest = gather_pieces(&area, &used, pieces, copy, &state);
    PyBuffer_Release(&area);
    return rest ? Py_BuildValue(has_state ? "nNI" : "nN", used, rest, state) : NULL;
}

static PyObject *gather(PyObject *module, PyObject *args)
{
    return gather_with(stream, args, false);
}

static PyObject *gather_cached(PyObject *module, PyObject *args)
{
    return gather_with(copy_into_cache, args, false);
}

static PyObject *map_aligned(PyObject *module, PyObject *args)
{
    int fd, advice;
    Py_ssize_t bytes, alignment;
    char *start;

    if (!PyArg_ParseTuple(args, "inni", &fd, &bytes, &alignment, &advice))
        return NULL;
    start = mmap(NULL, bytes + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start != MAP_FAILED)
        start = mmap(start + -(uintptr_t)start % alignment, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    if (start == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    (void)madvise(start, bytes, advice);
    return PyMemoryView_FromMemory(start, bytes, PyBUF_WRITE);
}

static PyObject *keep_freed_memory(PyObject *module, PyObject *args)
{
    int block_bytes, spare_bytes;

    if (!PyArg_ParseTuple(args, "ii", &block_bytes, &spare_bytes))
        return NULL;
#ifdef M_TRIM_THRESHOLD
    if (mallopt(M_MMAP_THRESHOLD, block_bytes))
        mallopt(M_TRIM_THRESHOLD, spare_bytes);
#endif
    Py_RETURN_NONE;
}

PyMethodDef memory_functions[] = {
    {"keep_freed_memory", keep_freed_memory, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"gather_cached", gather_cached, METH_VARARGS, NULL},
    {"map_aligned", map_aligned, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
