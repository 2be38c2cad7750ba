/* Fills a buffer from a socket. After each wait the CPU's caches are cold, which makes Python slow to resume. */
#include "native.h"

#include <poll.h>
#include <sys/socket.h>
#include <time.h>

#define CLOSED (-1)

double monotonic_seconds(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static PyObject *socket_fill(PyObject *module, PyObject *args)
{
    struct pollfd input = {.events = POLLIN};
    Py_buffer buffer;
    Py_ssize_t done = 0;
    double pause_seconds, most_seconds, waited = 0;
    int flowing = 1, error = 0;

    if (!PyArg_ParseTuple(args, "iw*dd", &input.fd, &buffer, &pause_seconds, &most_seconds))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    while (done < buffer.len && flowing && !error && waited < most_seconds) {
        double since = monotonic_seconds();
        ssize_t count;

        flowing = poll(&input, 1, (int)(1000 * pause_seconds)) > 0;
        waited += monotonic_seconds() - since;
        count = recv(input.fd, (char *)buffer.buf + done, buffer.len - done, MSG_DONTWAIT);
        if (count > 0)
            done += count;
        else if (count == 0)
            error = CLOSED;
        else if (errno != EAGAIN && errno != EINTR)
            error = errno;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return Py_BuildValue("ndi", done, waited, error);
}

PyMethodDef socket_functions[] = {
    {"socket_fill", socket_fill, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
