/* The loop over CopyData messages, through which nearly all of a backup's bytes pass. */
#include "native.h"

#define HEADER_BYTES 5

/* The size of the payload, if a data message starts here. Otherwise it is 0 or less. */
static int64_t payload_bytes(const char *message, int is_typed)
{
    uint32_t length;

    if (message[0] != 'd' || (is_typed && message[HEADER_BYTES] != 'd'))
        return 0;
    memcpy(&length, message + 1, 4);
    return (int64_t)(int32_t)be32toh(length) - 4 - is_typed;
}

static PyObject *take_copy_data(PyObject *module, PyObject *args)
{
    PyObject *view, *pieces;
    Py_buffer input;
    Py_ssize_t position;
    long long left;
    int is_typed;

    if (!PyArg_ParseTuple(args, "OnLpO!", &view, &position, &left, &is_typed, &PyList_Type, &pieces) ||
        PyObject_GetBuffer(view, &input, PyBUF_SIMPLE) < 0)
        return NULL;
    if (position < 0 || position > input.len || left < 0)
        PyErr_SetString(PyExc_ValueError, "the position is outside the view");
    while (!PyErr_Occurred() && position < input.len) {
        Py_ssize_t count;
        PyObject *piece;

        if (!left) {
            int64_t payload;

            if (input.len - position <= HEADER_BYTES + is_typed ||
                (payload = payload_bytes((char *)input.buf + position, is_typed)) <= 0)
                break;
            left = payload;
            position += HEADER_BYTES + is_typed;
        }
        count = left < input.len - position ? left : input.len - position;
        if ((piece = PySequence_GetSlice(view, position, position + count))) {
            PyList_Append(pieces, piece);
            Py_DECREF(piece);
        }
        position += count;
        left -= count;
    }
    PyBuffer_Release(&input);
    return PyErr_Occurred() ? NULL : Py_BuildValue("nL", position, left);
}

PyMethodDef wire_functions[] = {
    {"take_copy_data", take_copy_data, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
