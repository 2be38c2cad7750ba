#include "native.h"

int add_tls(PyObject *module)
{
    return 0;
}
