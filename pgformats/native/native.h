/* The inner loops of the codecs. They only find and check fields; what those mean, and every error, is in Python. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

int add_tar(PyObject *module);
int add_wire(PyObject *module);
