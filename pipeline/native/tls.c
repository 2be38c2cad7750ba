/* Moves a buffer through a TLS session. The caller gives OpenSSL's functions by address, so none is linked. */
#include "native.h"

#include <limits.h>
#include <poll.h>

#define WANT_READ 2
#define WANT_WRITE 3

/* SSL_read or SSL_write. Each call moves one record of at most 16 KiB. */
typedef int (*ssl_move_function)(void *ssl, void *buffer, int bytes);
typedef int (*ssl_get_error_function)(const void *ssl, int result);

/* Whether it is worth calling again. A wait that times out counts, since the socket may have less than would end it. */
static bool await_socket(int fd, int error, double until)
{
    struct pollfd socket = {.fd = fd, .events = error == WANT_READ ? POLLIN : POLLOUT};
    double seconds = until - monotonic_seconds();

    return (error == WANT_READ || error == WANT_WRITE) && seconds > 0 && poll(&socket, 1, 1 + 1000 * seconds) >= 0;
}

static PyObject *move_all(PyObject *args, const char *format)
{
    unsigned long long move_address, get_error_address, ssl_address;
    Py_buffer buffer;
    Py_ssize_t done = 0;
    double seconds, until;
    int fd, error = 0, number = 0;

    if (!PyArg_ParseTuple(args, format, &move_address, &get_error_address, &ssl_address, &buffer, &fd, &seconds))
        return NULL;
    until = monotonic_seconds() + seconds;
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
            if (await_socket(fd, error, until))
                error = 0;
        }
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return Py_BuildValue("nii", done, error, number);
}

static PyObject *tls_read(PyObject *module, PyObject *args)
{
    return move_all(args, "KKKw*id");
}

static PyObject *tls_write(PyObject *module, PyObject *args)
{
    return move_all(args, "KKKy*id");
}

PyMethodDef tls_functions[] = {
    {"tls_read", tls_read, METH_VARARGS, NULL},
    {"tls_write", tls_write, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
