/* Each file of the extension holds one mechanism and adds its names to the module. Policy lives in Python. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>

int add_hash(PyObject *module);
int add_memory(PyObject *module);
int add_pages(PyObject *module);
int add_records(PyObject *module);
int add_syscalls(PyObject *module);
int add_tls(PyObject *module);
int add_uring(PyObject *module);
