/* Python values to msgpack. Only exact types are taken, so no Python code runs meanwhile, and a
 * dict cannot change while it is read. Whatever is odd or wrong is left to storage/values.py. */
#include "core.h"

#include <math.h>

#define MAX_KEY_BYTES 1024 /* The limit is in characters, so Python judges a longer one. */
#define MAX_TOKEN_BYTES 9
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

__attribute__((noinline)) static double from_half(uint16_t half)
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

__attribute__((noinline)) static bool is_reserved(Text name)
{
    static const char *const reserved[] = {"iter", "_time", "_root_iter", "_nonfinite", "_extra"};
    for (size_t index = 0; index < sizeof reserved / sizeof *reserved; index++)
        if (name.size == strlen(reserved[index]) && !memcmp(name.data, reserved[index], name.size))
            return true;
    return false;
}

static bool read_key(PyObject *key, Text prefix, bool is_top, Text *name)
{
    if (!PyUnicode_CheckExact(key) || !read_text(key, name))
        return false;
    if (!name->size || prefix.size + name->size > MAX_KEY_BYTES)
        return false;
    bool may_be_reserved = is_top && !prefix.size && (name->data[0] == '_' || name->data[0] == 'i');
    return !(may_be_reserved && is_reserved(*name));
}

/* Keys that have been checked, by their address. Each is kept alive, so that none is mistaken. */
typedef struct {
    PyObject *key;
    size_t size;
    char name[48];
} KnownKey;

static KnownKey known_keys[1024];

__attribute__((noinline)) static bool learn_key(KnownKey *known, PyObject *key)
{
    Text name;
    if (!read_key(key, (Text){0}, true, &name) || name.size > sizeof known->name)
        return false;
    copy_bytes(known->name, name.data, known->size = name.size);
    Py_XDECREF(known->key);
    known->key = Py_NewRef(key);
    return true;
}

static inline const KnownKey *find_known_key(PyObject *key)
{
    KnownKey *known = &known_keys[(uintptr_t)key / 64 % 1024];
    return known->key == key || learn_key(known, key) ? known : NULL;
}

static inline char *write_word(char *at, int type, uint64_t bits)
{
    *at = (char)type;
    bits = __builtin_bswap64(bits);
    return copy_bytes(at + 1, (const char *)&bits, sizeof bits);
}

static inline char *write_number(char *at, Type type, Number number)
{
    if (type >= SIGNED)
        return write_word(at,
                          type == REAL     ? FLOAT64
                          : type == SIGNED ? INT64
                                           : UINT64,
                          number.bits);
    *at = (char)(type == NOTHING ? NIL : number.bits ? YES : NO);
    return at + 1;
}

static inline char *write_size(char *at, size_t size, int fixed, size_t fixed_limit, int longest)
{
    *at++ = (char)(size < fixed_limit ? fixed | (int)size : longest);
    uint32_t big_endian = __builtin_bswap32((uint32_t)size);
    return size < fixed_limit ? at : copy_bytes(at, (const char *)&big_endian, sizeof big_endian);
}

static inline char *write_text(char *at, Text prefix, Text text)
{
    at = write_size(at, prefix.size + text.size, FIX_TEXT, 32, TEXT32);
    if (prefix.size)
        at = copy_bytes(at, prefix.data, prefix.size);
    return copy_bytes(at, text.data, text.size);
}

static inline bool pack_size(Buffer *out, Py_ssize_t size, int fixed, int longest)
{
    char *at = buffer_room(out, MAX_TOKEN_BYTES);
    if (at)
        buffer_used(out, write_size(at, (size_t)size, fixed, 16, longest));
    return at != NULL;
}

static bool pack_list(Buffer *out, PyObject *list, size_t limit, int depth)
{
    bool is_list = PyList_CheckExact(list);
    Py_ssize_t size = is_list ? PyList_Size(list) : PyTuple_Size(list);
    bool is_whole = pack_size(out, size, FIX_LIST, LIST16 + 1);
    for (Py_ssize_t index = 0; is_whole && index < size; index++) {
        PyObject *item = is_list ? PyList_GetItem(list, index) : PyTuple_GetItem(list, index);
        is_whole = pack_value(out, item, limit, depth + 1);
    }
    return is_whole && out->size <= limit;
}

__attribute__((noinline)) bool pack_value(Buffer *out, PyObject *value, size_t limit, int depth)
{
    if (PyDict_CheckExact(value))
        return depth < MAX_DEPTH && pack_map(out, value, limit, depth + 1);
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value))
        return depth < MAX_DEPTH && pack_list(out, value, limit, depth);
    Type type = STRING;
    Number number = {0};
    Text text = {0};
    if (PyUnicode_CheckExact(value)
            ? (size_t)PyUnicode_GetLength(value) > limit || !read_text(value, &text)
            : !read_number(value, &type, &number))
        return false;
    char *at = buffer_room(out, MAX_TOKEN_BYTES + text.size);
    if (!at)
        return false;
    buffer_used(out,
                type == STRING ? write_text(at, (Text){0}, text) : write_number(at, type, number));
    return out->size <= limit;
}

__attribute__((noinline)) static bool pack_key(Buffer *out, PyObject *key, Text prefix, bool is_top)
{
    Text name;
    if (!read_key(key, prefix, is_top, &name))
        return false;
    char *at = buffer_room(out, MAX_TOKEN_BYTES + prefix.size + name.size);
    if (at)
        buffer_used(out, write_text(at, prefix, name));
    return at != NULL;
}

static inline char *write_known_key(char *at, Text prefix, const KnownKey *known)
{
    size_t size = known->size;
    at = write_size(at, prefix.size + size, FIX_TEXT, 32, TEXT32);
    at = prefix.size ? copy_bytes(at, prefix.data, prefix.size) : at;
    if (size > 16)
        memcpy(at, known->name, sizeof known->name);
    else
        memcpy(at, known->name, 16);
    return at + size;
}

/* Pack a dict or, if that is NULL, an array of pairs. Room for known keys with numbers is made in
 * advance, so that those cost no check and no call of our own. */
static inline bool pack_items(Buffer *out, PyObject *map, const Pair *pairs, Py_ssize_t count,
                              Text prefix, size_t limit, int depth)
{
    size_t most = (size_t)count * (2 * MAX_TOKEN_BYTES + prefix.size + sizeof known_keys->name);
    char *at = most <= 4 * limit ? buffer_room(out, MAX_TOKEN_BYTES + most) : NULL;
    if (!at)
        return false;
    at = write_size(at, (size_t)count, FIX_MAP, 16, MAP16 + 1);
    for (Py_ssize_t position = 0; count; count--) {
        PyObject *key, *value;
        if (pairs) {
            key = pairs->key;
            value = pairs++->value;
        } else if (!PyDict_Next(map, &position, &key, &value)) {
            return false;
        }
        const KnownKey *known = find_known_key(key);
        if (known && PyFloat_CheckExact(value)) {
            Number number = {.real = PyFloat_AsDouble(value)};
            at = write_word(write_known_key(at, prefix, known), FLOAT64, number.bits);
            continue;
        }
        Type type;
        Number number;
        at = known ? write_known_key(at, prefix, known) : at;
        if (known && read_number(value, &type, &number)) {
            at = write_number(at, type, number);
            continue;
        }
        buffer_used(out, at);
        if (!(known || pack_key(out, key, prefix, depth == 0)) ||
            !pack_value(out, value, limit, depth) || !(at = buffer_room(out, most)))
            return false;
    }
    buffer_used(out, at);
    return out->size <= limit;
}

__attribute__((flatten)) bool pack_map(Buffer *out, PyObject *map, size_t limit, int depth)
{
    return pack_items(out, map, NULL, PyDict_Size(map), (Text){0}, limit, depth);
}

__attribute__((flatten)) bool pack_scoped(Buffer *out, PyObject *map, Text prefix, size_t limit)
{
    return prefix.size + sizeof known_keys->name <= MAX_KEY_BYTES &&
           pack_items(out, map, NULL, PyDict_Size(map), prefix, limit, 0);
}

__attribute__((flatten)) bool pack_pairs(Buffer *out, const Pair *pairs, int count, size_t limit)
{
    return pack_items(out, NULL, pairs, count, (Text){0}, limit, 0);
}

bool is_plain_key(PyObject *key, Text prefix)
{
    Text name;
    return (!prefix.size && find_known_key(key)) || read_key(key, prefix, true, &name);
}
