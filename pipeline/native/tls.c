/* Moves a buffer through a TLS session. The caller gives OpenSSL's functions by address, so none is linked. */
#include "native.h"

#include <limits.h>

/* SSL_read or SSL_write. Each call moves one record of at most 16 KiB. */
typedef int (*ssl_move_function)(void *ssl, void *buffer, int bytes);
typedef int (*ssl_get_error_function)(const void *ssl, int result);

static PyObject *move_all(PyObject *args, const char *format)
{
    unsigned long long move_address, get_error_address, ssl_address;
    Py_buffer buffer;
    Py_ssize_t done = 0;
    int error = 0, number = 0;

    if (!PyArg_ParseTuple(args, format, &move_address, &get_error_address, &ssl_address, &buffer))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    while (done < buffer.len && !error) {
        void *ssl = (void *)(uintptr_t)ssl_address;
        int wanted = buffer.len - done < INT_MAX ? (int)(buffer.len - done) : INT_MAX;
        int result;

        errno = 0;
        result = ((ssl_move_function)(uintptr_t)move_address)(ssl, (char *)buffer.buf + done, wanted);
        if (result > 0) {
            done += result;
        } else {
            number = errno;
            error = ((ssl_get_error_function)(uintptr_t)get_error_address)(ssl, result);
        }
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return Py_BuildValue("nii", done, error, number);
}

static PyObject *tls_read(PyObject *module, PyObject *args)
{
    return move_all(args, "KKKw*");
}

static PyObject *tls_write(PyObject *module, PyObject *args)
{
    return move_all(args, "KKKy*");
}

PyMethodDef tls_functions[] = {
    {"tls_read", tls_read, METH_VARARGS, NULL},
    {"tls_write", tls_write, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
