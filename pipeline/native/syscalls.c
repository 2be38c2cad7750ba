/* System calls that Python's os module lacks, always or in builds for an old C library such as conda-forge's. */
#include "native.h"

#include "kernel.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

static PyObject *none_or_errno(int result)
{
    if (result < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

/* Not posix_fallocate, which writes every block where the filesystem cannot preallocate. */
static PyObject *call_fallocate(PyObject *module, PyObject *args)
{
    int fd, result;
    long long offset, length;

    if (!PyArg_ParseTuple(args, "iLL", &fd, &offset, &length))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    do
        result = fallocate(fd, 0, offset, length);
    while (result < 0 && errno == EINTR);
    Py_END_ALLOW_THREADS
    return none_or_errno(result);
}

static PyObject *call_syncfs(PyObject *module, PyObject *args)
{
    int fd, result;

    if (!PyArg_ParseTuple(args, "i", &fd))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    result = syncfs(fd);
    Py_END_ALLOW_THREADS
    return none_or_errno(result);
}

static PyObject *set_parent_death_signal(PyObject *module, PyObject *args)
{
    int number;

    if (!PyArg_ParseTuple(args, "i", &number))
        return NULL;
    return none_or_errno(prctl(PR_SET_PDEATHSIG, (unsigned long)number, 0UL, 0UL, 0UL));
}

static PyObject *set_io_priority(PyObject *module, PyObject *args)
{
    const int this_process = 1;
    int priority;

    if (!PyArg_ParseTuple(args, "i", &priority))
        return NULL;
    return none_or_errno((int)syscall(__NR_ioprio_set, this_process, 0, priority));
}

static PyObject *memory_file(PyObject *module, PyObject *unused)
{
    const unsigned close_on_exec = 1;
    long fd = syscall(__NR_memfd_create, "bbpipe", close_on_exec);

    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

/* The answer is read by its offsets, since older headers do not have the field. */
static PyObject *lacks_direct_io(PyObject *module, PyObject *args)
{
    enum { WANT_DIRECT_ALIGNMENT = 0x2000, MASK = 0, DIRECT_OFFSET_ALIGNMENT = 156 / 4 };
    _Alignas(8) uint32_t answer[256 / 4];
    int fd;

    if (!PyArg_ParseTuple(args, "i", &fd))
        return NULL;
    if (syscall(__NR_statx, fd, "", AT_EMPTY_PATH, WANT_DIRECT_ALIGNMENT, answer) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    return PyBool_FromLong(answer[MASK] & WANT_DIRECT_ALIGNMENT && !answer[DIRECT_OFFSET_ALIGNMENT]);
}

PyMethodDef syscalls_functions[] = {
    {"fallocate", call_fallocate, METH_VARARGS, NULL},
    {"syncfs", call_syncfs, METH_VARARGS, NULL},
    {"set_parent_death_signal", set_parent_death_signal, METH_VARARGS, NULL},
    {"set_io_priority", set_io_priority, METH_VARARGS, NULL},
    {"lacks_direct_io", lacks_direct_io, METH_VARARGS, NULL},
    {"memory_file", memory_file, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
