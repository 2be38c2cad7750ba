#include "native.h"

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "bbpipe.pgformats._native",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);

    if (module != NULL && (PyModule_AddFunctions(module, tar_functions) < 0 ||
                           PyModule_AddFunctions(module, wire_functions) < 0 || add_wal(module) < 0))
        Py_CLEAR(module);
    return module;
}
