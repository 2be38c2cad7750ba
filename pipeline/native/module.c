#include "native.h"

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "bbpipe.pipeline._native",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);

    if (module != NULL &&
        (add_memory(module) < 0 || add_pages(module) < 0 || add_syscalls(module) < 0 || add_tls(module) < 0 ||
         add_uring(module) < 0 || add_hash(module) < 0 || add_crc_copy(module) < 0 || add_socket(module) < 0 ||
         add_compare(module) < 0))
        Py_CLEAR(module);
    return module;
}
