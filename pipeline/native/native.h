/* Each file of the extension holds one mechanism and adds its names to the module. Policy lives in Python. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <stdint.h>

int add_compare(PyObject *module);
int add_hash(PyObject *module);
int add_memory(PyObject *module);
int add_crc_copy(PyObject *module);
int add_pages(PyObject *module);
int add_socket(PyObject *module);
int add_syscalls(PyObject *module);
int add_tls(PyObject *module);
int add_uring(PyObject *module);

/* Copies the bytes. It takes what it returned for the bytes before, such as their checksum. */
typedef uint32_t (*copier)(char *to, const char *from, size_t bytes, uint32_t state);
/* Copies pieces to the area from `used` on, and gives a new list of those that did not fit, or NULL for an error. */
PyObject *gather_pieces(Py_buffer *area, Py_ssize_t *used, PyObject *pieces, copier copy, uint32_t *state);
