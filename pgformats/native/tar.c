/* The fields of a tar header. A cluster can have millions of files, and so of headers. */
#include "native.h"

#define NO_NUMBER (-1)
#define BASE_256 0x80
#define NUMBER(field) number((const unsigned char *)(field), sizeof(field))
#define LENGTH(field) ((Py_ssize_t)strnlen(field, sizeof(field)))

struct header {
    char name[100], mode[8], uid[8], gid[8], size[12], modified[12], checksum[8], flag, link[100];
    char magic[6], version[2], user[32], group[32], device[16], prefix[155], padding[12];
};

static int is_blank(unsigned char byte)
{
    return byte == ' ' || byte == '\0';
}

/* A number is in octal between blanks, or in GNU's base-256 form. */
static long long number(const unsigned char *field, size_t width)
{
    const unsigned char *end = field + width;
    long long value = 0;

    if (*field == BASE_256) {
        while (++field < end) {
            if (value > INT64_MAX >> 8)
                return NO_NUMBER;
            value = value << 8 | *field;
        }
        return value;
    }
    while (field < end && is_blank(*field))
        field++;
    while (field < end && *field >= '0' && *field <= '7')
        value = value << 3 | (*field++ - '0');
    while (field < end && is_blank(*field))
        field++;
    return field == end ? value : NO_NUMBER;
}

static int is_sound(const struct header *header)
{
    int sum = 0;

    for (size_t index = 0; index < sizeof(*header); index++)
        sum += ((const unsigned char *)header)[index];
    /* The checksum's own field counts as spaces. */
    for (size_t index = 0; index < sizeof(header->checksum); index++)
        sum += ' ' - (unsigned char)header->checksum[index];
    return memcmp(header->magic, "ustar", 5) == 0 && NUMBER(header->checksum) == sum;
}

static PyObject *whole_name(const struct header *header)
{
    char name[sizeof(header->prefix) + 1 + sizeof(header->name)];
    /* GNU's magic ends with a space, and its headers have other fields in the place of the prefix. */
    Py_ssize_t length = header->magic[5] == '\0' ? LENGTH(header->prefix) : 0;

    if (length) {
        memcpy(name, header->prefix, length);
        name[length++] = '/';
    }
    memcpy(name + length, header->name, LENGTH(header->name));
    return PyBytes_FromStringAndSize(name, length + LENGTH(header->name));
}

static const struct header *header_in(PyObject *block)
{
    char *bytes;
    Py_ssize_t length;

    if (PyBytes_AsStringAndSize(block, &bytes, &length) < 0)
        return NULL;
    if (length == sizeof(struct header))
        return (const struct header *)bytes;
    PyErr_SetString(PyExc_ValueError, "a tar header has 512 bytes");
    return NULL;
}

static PyObject *tar_fields(PyObject *module, PyObject *block)
{
    const struct header *header = header_in(block);

    if (header == NULL)
        return NULL;
    if (!is_sound(header))
        Py_RETURN_NONE;
    return Py_BuildValue("cNy#LL", header->flag, whole_name(header), header->link, LENGTH(header->link),
                         NUMBER(header->size), NUMBER(header->mode));
}

static PyObject *tar_modified_seconds(PyObject *module, PyObject *block)
{
    const struct header *header = header_in(block);

    return header ? PyLong_FromLongLong(NUMBER(header->modified)) : NULL;
}

PyMethodDef tar_functions[] = {
    {"tar_fields", tar_fields, METH_O, NULL},
    {"tar_modified_seconds", tar_modified_seconds, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
