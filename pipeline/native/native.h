/* Each file of the extension holds one mechanism and adds its names to the module. Policy lives in Python. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#define WITH_AVX2 __attribute__((target("avx2")))
#define HAS_AVX2 __builtin_cpu_supports("avx2")
#else
#define WITH_AVX2
#define HAS_AVX2 false
#endif

extern PyMethodDef compare_functions[], hash_functions[], memory_functions[], pages_functions[], rows_functions[],
    socket_functions[], syscalls_functions[], tls_functions[];
/* These have more to do than to add a table of functions. */
int add_crc_copy(PyObject *module);
int add_uring(PyObject *module);

double monotonic_seconds(void);

/* Copies the bytes. It takes what it returned for the bytes before, such as their checksum. */
typedef uint32_t (*copier)(char *to, const char *from, size_t bytes, uint32_t state);
/* What each `gather` function does. If it `has_state`, that is its last argument and its last result. */
PyObject *gather_with(copier copy, PyObject *args, bool has_state);
