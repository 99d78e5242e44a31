/* Python values to msgpack. Only exact types are taken, so no Python code runs meanwhile, and a
 * dict cannot change while it is read. Whatever is odd or wrong is left to storage/values.py. */
#include "core.h"

#include <math.h>

#define MAX_KEY_BYTES 1024 /* The limit is in characters, so Python judges a longer one. */
#define MAX_DEPTH 16
#define MAX_SCALAR_TYPES 24

/* A numpy scalar type, and where in its objects the number lies. */
typedef struct {
    PyTypeObject *type;
    size_t offset, size;
    int kind;
} ScalarType;

static ScalarType scalar_types[MAX_SCALAR_TYPES];
static size_t scalar_type_count;

static const ScalarType *find_scalar_type(PyObject *value)
{
    for (size_t index = 0; index < scalar_type_count; index++)
        if (scalar_types[index].type == Py_TYPE(value))
            return &scalar_types[index];
    return NULL;
}

/* The sample's own buffer says where its number is, so nothing is assumed of numpy's layout. */
PyObject *learn_scalar(PyObject *module, PyObject *arguments)
{
    (void)module;
    PyObject *sample;
    int kind;
    Py_buffer view;
    if (!PyArg_ParseTuple(arguments, "OC", &sample, &kind) ||
        PyObject_GetBuffer(sample, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    uintptr_t offset = (uintptr_t)view.buf - (uintptr_t)sample;
    size_t size = (size_t)view.len;
    PyBuffer_Release(&view);
    bool is_inside = offset == sizeof(PyObject) && size >= 1 && size <= 8;
    if (is_inside && !find_scalar_type(sample) && scalar_type_count < MAX_SCALAR_TYPES) {
        Py_INCREF((PyObject *)Py_TYPE(sample));
        scalar_types[scalar_type_count++] = (ScalarType){Py_TYPE(sample), offset, size, kind};
    }
    Py_RETURN_NONE;
}

static double from_half(uint16_t half)
{
    int exponent = half >> 10 & 31, fraction = half & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(fraction + 1024, exponent - 25)
                                 : ldexp(fraction, -24);
    return half >> 15 ? -size : size;
}

static bool read_numpy_scalar(PyObject *value, Type *type, Number *number)
{
    const ScalarType *scalar = find_scalar_type(value);
    if (!scalar)
        return false;
    const char *source = (const char *)value + scalar->offset;
    if (scalar->kind == 'f' && scalar->size == sizeof(float)) {
        float single;
        memcpy(&single, source, sizeof single);
        number->real = single;
    } else if (scalar->size == sizeof *number) {
        memcpy(number, source, sizeof *number);
    } else {
        number->bits = 0;
        for (size_t index = scalar->size; index--;)
            number->bits = number->bits << 8 | (unsigned char)source[index];
    }
    unsigned unused_bits = 64 - 8 * (unsigned)scalar->size;
    if (scalar->kind == 'i')
        number->whole = (int64_t)(number->bits << unused_bits) >> unused_bits;
    if (scalar->kind == 'f' && scalar->size == 2)
        number->real = from_half((uint16_t)number->bits);
    *type = scalar->kind == 'f'   ? REAL
            : scalar->kind == 'i' ? SIGNED
            : scalar->kind == 'u' ? UNSIGNED
                                  : BOOLEAN;
    return true;
}

/* Also takes None and bools. An int past int64 is rare, and left to Python. */
bool read_number(PyObject *value, Type *type, Number *number)
{
    if (PyFloat_CheckExact(value)) {
        *type = REAL;
        number->real = PyFloat_AsDouble(value);
        return true;
    }
    if (PyLong_CheckExact(value)) {
        int overflow;
        *type = SIGNED;
        number->whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow;
    }
    if (value == Py_None || PyBool_Check(value)) {
        *type = value == Py_None ? NOTHING : BOOLEAN;
        number->bits = value == Py_True;
        return true;
    }
    return read_numpy_scalar(value, type, number);
}

PyObject *number_object(Type type, Number number)
{
    return type == REAL       ? PyFloat_FromDouble(number.real)
           : type == SIGNED   ? PyLong_FromLongLong(number.whole)
           : type == UNSIGNED ? PyLong_FromUnsignedLongLong(number.bits)
           : type == BOOLEAN  ? PyBool_FromLong(number.bits != 0)
                              : Py_NewRef(Py_None);
}

static inline bool read_text(PyObject *string, Text *text)
{
    Py_ssize_t size;
    text->data = PyUnicode_AsUTF8AndSize(string, &size);
    text->size = (size_t)size;
    if (!text->data)
        PyErr_Clear();
    return text->data != NULL;
}

static bool is_reserved(Text name)
{
    static const char *const reserved[] = {"iter", "_time", "_root_iter", "_nonfinite", "_extra"};
    for (size_t index = 0; index < sizeof reserved / sizeof *reserved; index++)
        if (name.size == strlen(reserved[index]) && !memcmp(name.data, reserved[index], name.size))
            return true;
    return false;
}

bool read_key(PyObject *key, Text prefix, bool is_top, Text *name)
{
    if (!PyUnicode_CheckExact(key) || !read_text(key, name))
        return false;
    if (!name->size || prefix.size + name->size > MAX_KEY_BYTES)
        return false;
    bool may_be_reserved = is_top && !prefix.size && (name->data[0] == '_' || name->size == 4);
    return !(may_be_reserved && is_reserved(*name));
}

static inline void pack_word(Buffer *out, int type, uint64_t bits)
{
    char *to = buffer_extend(out, 9);
    if (to) {
        bits = __builtin_bswap64(bits);
        *to = (char)type;
        memcpy(to + 1, &bits, 8);
    }
}

static inline void pack_size(Buffer *out, size_t size, int fixed, size_t fixed_limit, int longest)
{
    if (size < fixed_limit) {
        buffer_add_byte(out, fixed | (int)size);
    } else {
        uint32_t big_endian = __builtin_bswap32((uint32_t)size);
        buffer_add_byte(out, longest);
        buffer_add(out, &big_endian, 4);
    }
}

static inline void pack_text(Buffer *out, Text prefix, Text text)
{
    pack_size(out, prefix.size + text.size, FIX_TEXT, 32, TEXT32);
    if (prefix.size)
        buffer_add(out, prefix.data, prefix.size);
    buffer_add(out, text.data, text.size);
}

static bool pack_list(Buffer *out, PyObject *list, size_t limit, int depth)
{
    bool is_list = PyList_CheckExact(list);
    Py_ssize_t size = is_list ? PyList_Size(list) : PyTuple_Size(list);
    pack_size(out, (size_t)size, FIX_LIST, 16, LIST16 + 1);
    for (Py_ssize_t index = 0; index < size; index++) {
        PyObject *item = is_list ? PyList_GetItem(list, index) : PyTuple_GetItem(list, index);
        if (!pack_value(out, item, limit, depth + 1))
            return false;
    }
    return true;
}

bool pack_value(Buffer *out, PyObject *value, size_t limit, int depth)
{
    Type type;
    Number number;
    Text text;
    if (read_number(value, &type, &number)) {
        if (type == NOTHING || type == BOOLEAN)
            buffer_add_byte(out, type == NOTHING ? NIL : number.bits ? YES : NO);
        else
            pack_word(out, type == REAL ? FLOAT64 : type == SIGNED ? INT64 : UINT64, number.bits);
    } else if (PyUnicode_CheckExact(value)) {
        if ((size_t)PyUnicode_GetLength(value) > limit || !read_text(value, &text))
            return false;
        pack_text(out, (Text){0}, text);
    } else if (depth >= MAX_DEPTH) {
        return false;
    } else if (PyDict_CheckExact(value)) {
        return pack_map(out, value, (Text){0}, limit, depth + 1);
    } else if (!(PyList_CheckExact(value) || PyTuple_CheckExact(value)) ||
               !pack_list(out, value, limit, depth)) {
        return false;
    }
    return out->size <= limit && !out->has_failed;
}

/* Flattened, so that a flat row of numbers costs no call of our own. */
__attribute__((flatten)) bool pack_map(Buffer *out, PyObject *map, Text prefix, size_t limit,
                                       int depth)
{
    Py_ssize_t left = PyDict_Size(map), position = 0;
    PyObject *key, *value;
    Text name;
    pack_size(out, (size_t)left, FIX_MAP, 16, MAP16 + 1);
    while (left-- && PyDict_Next(map, &position, &key, &value)) {
        if (!read_key(key, prefix, depth == 0, &name))
            return false;
        pack_text(out, prefix, name);
        if (!pack_value(out, value, limit, depth))
            return false;
    }
    return out->size <= limit && !out->has_failed;
}
