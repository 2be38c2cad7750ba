/* One io_uring instance that reads and writes, on the kernel's own interface. Not safe to share between threads. */
#include "native.h"

#include "kernel.h"

#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    PyObject_HEAD
    int fd;
    char *queues;
    size_t queues_bytes;
    struct io_uring_sqe *entries;
    size_t entries_bytes;
    struct io_uring_params layout;
} Uring;

static unsigned *field(Uring *self, unsigned offset)
{
    return (unsigned *)(self->queues + offset);
}

static unsigned load(Uring *self, unsigned offset)
{
    return __atomic_load_n(field(self, offset), __ATOMIC_ACQUIRE);
}

static void store(Uring *self, unsigned offset, unsigned value)
{
    __atomic_store_n(field(self, offset), value, __ATOMIC_RELEASE);
}

static unsigned unsubmitted(Uring *self)
{
    return load(self, self->layout.sq_off.tail) - load(self, self->layout.sq_off.head);
}

static unsigned unreaped(Uring *self)
{
    return load(self, self->layout.cq_off.tail) - load(self, self->layout.cq_off.head);
}

static void *map(int fd, size_t bytes, off_t part)
{
    void *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, part);

    return address == MAP_FAILED ? NULL : address;
}

static int set_up(Uring *self, unsigned depth)
{
    struct io_uring_params *layout = &self->layout;
    size_t submissions_end, completions_end;

    self->fd = (int)syscall(__NR_io_uring_setup, depth, layout);
    if (self->fd < 0)
        return -1;
    /* This flag came with Linux 5.6, as did plain reads and writes. One mapping for both queues is older. */
    if (!(layout->features & IORING_FEAT_RW_CUR_POS)) {
        errno = ENOSYS;
        return -1;
    }
    submissions_end = layout->sq_off.array + layout->sq_entries * sizeof(unsigned);
    completions_end = layout->cq_off.cqes + layout->cq_entries * sizeof(struct io_uring_cqe);
    self->queues_bytes = submissions_end > completions_end ? submissions_end : completions_end;
    self->entries_bytes = layout->sq_entries * sizeof(struct io_uring_sqe);
    if (!(self->queues = map(self->fd, self->queues_bytes, IORING_OFF_SQ_RING)) ||
        !(self->entries = map(self->fd, self->entries_bytes, IORING_OFF_SQES)))
        return -1;
    for (unsigned i = 0; i < layout->sq_entries; i++)
        field(self, layout->sq_off.array)[i] = i;
    /* A seccomp filter may allow the set-up and deny the rest. */
    return syscall(__NR_io_uring_enter, self->fd, 0, 0, 0, NULL, 0) < 0 ? -1 : 0;
}

static PyObject *uring_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    unsigned depth;
    Uring *self;

    if (!PyArg_ParseTuple(args, "I", &depth) || !(self = (Uring *)PyType_GenericAlloc(type, 0)))
        return NULL;
    if (set_up(self, depth) < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void uring_dealloc(Uring *self)
{
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);

    if (self->entries)
        munmap(self->entries, self->entries_bytes);
    if (self->queues)
        munmap(self->queues, self->queues_bytes);
    if (self->fd >= 0)
        close(self->fd);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *uring_queue(Uring *self, PyObject *args)
{
    int is_write, fd;
    Py_buffer buffer;
    unsigned long long offset, token;
    unsigned tail = load(self, self->layout.sq_off.tail);

    if (unsubmitted(self) == self->layout.sq_entries) {
        PyErr_SetString(PyExc_OverflowError, "the submission queue is full");
        return NULL;
    }
    if (!PyArg_ParseTuple(args, "piw*KK", &is_write, &fd, &buffer, &offset, &token))
        return NULL;
    self->entries[tail & (self->layout.sq_entries - 1)] = (struct io_uring_sqe){
        .opcode = is_write ? IORING_OP_WRITE : IORING_OP_READ,
        .fd = fd,
        .off = offset,
        .addr = (uintptr_t)buffer.buf,
        .len = buffer.len < (1 << 30) ? (unsigned)buffer.len : 1u << 30,
        .user_data = token,
    };
    PyBuffer_Release(&buffer);
    store(self, self->layout.sq_off.tail, tail + 1);
    Py_RETURN_NONE;
}

static PyObject *uring_reap(Uring *self, PyObject *args)
{
    int timeout_ms;
    long result = 0;
    PyObject *completions;
    struct pollfd readable = {.fd = self->fd, .events = POLLIN};
    struct io_uring_cqe *cqes = (struct io_uring_cqe *)field(self, self->layout.cq_off.cqes);

    if (!PyArg_ParseTuple(args, "i", &timeout_ms))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    if (unsubmitted(self))
        result = syscall(__NR_io_uring_enter, self->fd, unsubmitted(self), 0, 0, NULL, 0);
    /* After these errors the entries are still queued, and the next call submits them. */
    if (result < 0 && (errno == EINTR || errno == EAGAIN || errno == EBUSY))
        result = 0;
    if (result >= 0 && timeout_ms > 0 && !unreaped(self) && poll(&readable, 1, timeout_ms) < 0 && errno != EINTR)
        result = -1;
    Py_END_ALLOW_THREADS
    if (result < 0)
        return PyErr_SetFromErrno(PyExc_OSError);

    completions = PyList_New(0);
    while (completions && unreaped(self)) {
        unsigned head = load(self, self->layout.cq_off.head);
        struct io_uring_cqe *cqe = &cqes[head & (self->layout.cq_entries - 1)];
        PyObject *pair = Py_BuildValue("Ki", (unsigned long long)cqe->user_data, cqe->res);

        if (!pair || PyList_Append(completions, pair) < 0)
            Py_CLEAR(completions);
        Py_XDECREF(pair);
        store(self, self->layout.cq_off.head, head + 1);
    }
    return completions;
}

static PyMethodDef methods[] = {
    {"queue", (PyCFunction)uring_queue, METH_VARARGS, NULL},
    {"reap", (PyCFunction)uring_reap, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, uring_new},
    {Py_tp_dealloc, uring_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

static PyType_Spec spec = {"bbpipe.pipeline._native.Uring", sizeof(Uring), 0, Py_TPFLAGS_DEFAULT, slots};

int add_uring(PyObject *module)
{
    PyObject *type = PyType_FromSpec(&spec);
    int result = type ? PyModule_AddObjectRef(module, "Uring", type) : -1;

    Py_XDECREF(type);
    return result;
}
