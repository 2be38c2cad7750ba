/* Fills a buffer from a TLS session. The caller gives OpenSSL's functions by address, so none is linked. */
#include "native.h"

#include <limits.h>

typedef int (*ssl_read_function)(void *ssl, void *buffer, int bytes);
typedef int (*ssl_get_error_function)(const void *ssl, int result);

static PyObject *tls_read(PyObject *module, PyObject *args)
{
    unsigned long long read_address, get_error_address, ssl_address;
    Py_buffer buffer;
    Py_ssize_t done = 0;
    int error = 0, number = 0;

    if (!PyArg_ParseTuple(args, "KKKw*", &read_address, &get_error_address, &ssl_address, &buffer))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    while (done < buffer.len && !error) {
        void *ssl = (void *)(uintptr_t)ssl_address;
        int wanted = buffer.len - done < INT_MAX ? (int)(buffer.len - done) : INT_MAX;
        int result;

        errno = 0;
        result = ((ssl_read_function)(uintptr_t)read_address)(ssl, (char *)buffer.buf + done, wanted);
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

PyMethodDef tls_functions[] = {
    {"tls_read", tls_read, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
