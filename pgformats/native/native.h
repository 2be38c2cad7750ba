/* The inner loops of the codecs. They only find and check fields; what those mean, and every error, is in Python. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <endian.h>
#include <stdint.h>
#include <string.h>

extern PyMethodDef regroup_functions[], tar_functions[], ungroup_functions[], wire_functions[];
int add_wal(PyObject *module);

/* Adds bytes to a CRC32C, once `prepare_crc32c` has been called. The caller inverts it at the start and at the end. */
extern uint32_t (*update_crc32c)(uint32_t crc, const unsigned char *data, size_t count);
void prepare_crc32c(void);

/* A little-endian number of up to 8 bytes. */
static inline uint64_t number_at(const unsigned char *data, size_t count)
{
    uint64_t number = 0;

    memcpy(&number, data, count);
    return le64toh(number);
}
