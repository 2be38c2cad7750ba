/* Compares two buffers unit by unit. Python compares memory views one byte at a time. */
#include "native.h"

static int append_run(PyObject *runs, Py_ssize_t start, Py_ssize_t end)
{
    PyObject *run = Py_BuildValue("nn", start, end);
    int result = run == NULL ? -1 : PyList_Append(runs, run);

    Py_XDECREF(run);
    return result;
}

static int find_runs(PyObject *runs, const Py_buffer *wanted, const Py_buffer *held, Py_ssize_t unit)
{
    Py_ssize_t run_start = -1;

    for (Py_ssize_t start = 0, count; start < wanted->len; start += count) {
        count = wanted->len - start < unit ? wanted->len - start : unit;
        if (start + count > held->len || memcmp((char *)wanted->buf + start, (char *)held->buf + start, count) != 0) {
            if (run_start < 0)
                run_start = start;
        } else if (run_start >= 0) {
            if (append_run(runs, run_start, start) < 0)
                return -1;
            run_start = -1;
        }
    }
    return run_start < 0 ? 0 : append_run(runs, run_start, wanted->len);
}

static PyObject *differing_runs(PyObject *module, PyObject *args)
{
    Py_buffer wanted, held;
    Py_ssize_t unit;
    PyObject *runs = NULL;

    if (!PyArg_ParseTuple(args, "y*y*n", &wanted, &held, &unit))
        return NULL;
    if (unit <= 0)
        PyErr_SetString(PyExc_ValueError, "the unit must be positive");
    else if ((runs = PyList_New(0)) != NULL && find_runs(runs, &wanted, &held, unit) < 0)
        Py_CLEAR(runs);
    PyBuffer_Release(&wanted);
    PyBuffer_Release(&held);
    return runs;
}

PyMethodDef compare_functions[] = {
    {"differing_runs", differing_runs, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
