#include "native.h"

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "bbpipe.pipeline._native",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void)
{
    PyMethodDef *tables[] = {compare_functions, hash_functions,   memory_functions,   pages_functions,
                             rows_functions,    socket_functions, syscalls_functions, tls_functions};
    PyObject *module = PyModule_Create(&definition);

    for (size_t index = 0; module != NULL && index < Py_ARRAY_LENGTH(tables); index++)
        if (PyModule_AddFunctions(module, tables[index]) < 0)
            Py_CLEAR(module);
    if (module != NULL && (add_uring(module) < 0 || add_crc_copy(module) < 0))
        Py_CLEAR(module);
    return module;
}
