/* Python values to msgpack. Only exact types are taken, so no Python code runs meanwhile, and a
 * dict cannot change while it is read. Whatever is odd or wrong is left to storage/values/. */
#include "caller.h"

#define MAX_KEY_BYTES 1024 /* The limit is in characters, so Python judges a longer one. */
#define MAX_TOKEN_BYTES 9
#define MAX_DEPTH 16
#define GROUP 32
#define LONG_LIST 64
#define LONG_TEXT 256
#define MIN_GAP 1024

Body *scratch;

void free_body(Body *body)
{
    if (!body)
        return;
    empty_body(body);
    PyMem_Free(body->bytes.data);
    PyMem_Free(body->gaps.data);
    PyMem_Free(body->arrays.data);
    PyMem_Free(body);
}

PyObject *body_as_bytes(Body *body)
{
    for (size_t index = 0; index < COUNT(Gap, body->gaps); index++) {
        const Gap *gap = &ITEMS(Gap, body->gaps)[index];
        memcpy(body->bytes.data + gap->offset, gap->text.data, gap->text.size);
    }
    PyObject *bytes =
        PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(body->bytes.size + body->arrays.size));
    if (bytes) {
        char *at = copy_bytes(PyBytes_AsString(bytes), body->bytes.data, body->bytes.size);
        copy_bytes(at, body->arrays.data, body->arrays.size);
    }
    return bytes;
}

static inline bool read_text(PyObject *string, Text *text)
{
    Py_ssize_t size;
    bool collects = PyGC_Disable(); /* Making the error for a surrogate must run no finalizer. */
    text->data = PyUnicode_AsUTF8AndSize(string, &size);
    text->size = (size_t)size;
    if (!text->data)
        PyErr_Clear();
    if (collects)
        PyGC_Enable();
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

bool pack_map_size(Buffer *out, Py_ssize_t size)
{
    return pack_size(out, size, FIX_MAP, MAP16 + 1);
}

bool pack_number(Buffer *out, Type type, Number number)
{
    char *at = buffer_room(out, MAX_TOKEN_BYTES);
    if (at)
        buffer_used(out, write_number(at, type, number));
    return at != NULL;
}

static bool pack_list(Body *body, PyObject *list, size_t limit, int depth)
{
    Buffer *out = &body->bytes;
    bool is_list = PyList_CheckExact(list);
    Py_ssize_t size = is_list ? PyList_Size(list) : PyTuple_Size(list);
    if (is_list && size >= LONG_LIST && pack_list_as_array(body, list, limit))
        return out->size <= limit;
    bool is_whole = pack_size(out, size, FIX_LIST, LIST16 + 1);
    for (Py_ssize_t index = 0; is_whole && index < size; index++) {
        PyObject *item = is_list ? PyList_GetItem(list, index) : PyTuple_GetItem(list, index);
        is_whole = pack_value(body, item, limit, depth + 1);
    }
    return is_whole && out->size <= limit;
}

/* The stable ABI has no other way to ask. Called directly, it cannot raise. */
static PyCFunction str_isascii;

bool prepare_packing(void)
{
    if (!scratch && !(scratch = PyMem_Calloc(1, sizeof(Body))))
        return PyErr_NoMemory();
    PyObject *string = PyUnicode_FromString("");
    PyObject *method = string ? PyObject_GetAttrString(string, "isascii") : NULL;
    if (method && PyCFunction_GetFlags(method) == METH_NOARGS)
        str_isascii = PyCFunction_GetFunction(method);
    Py_XDECREF(method);
    Py_XDECREF(string);
    return !PyErr_Occurred();
}

static bool is_wide(PyObject *string)
{
    PyObject *answer = str_isascii ? str_isascii(string, NULL) : NULL;
    Py_XDECREF(answer);
    return answer == Py_False;
}

/* Python is slower at this, and would keep the UTF-8 for as long as the string lives. */
static bool pack_wide_text(Body *body, PyObject *string, size_t length)
{
    static Buffer widened; /* One for all texts, so that it stays in the cache. */
    widened.has_failed = false;
    Buffer *out = &body->bytes;
    Py_UCS4 *codes = (void *)buffer_room(&widened, length * sizeof *codes);
    char *at = codes ? buffer_room(out, MAX_TOKEN_BYTES + 4 * length) : NULL, *end = NULL;
    fetch_pages((uintptr_t)string, 2 * length); /* Most such text has two bytes a code. */
    if (at && PyUnicode_AsUCS4(string, codes, (Py_ssize_t)length, 0))
        end = write_utf8(at + 1 + sizeof(uint32_t), codes, length, &body->wanted);
    if (end) {
        write_size(at, (size_t)(end - at) - 1 - sizeof(uint32_t), FIX_TEXT, 0, TEXT32);
        buffer_used(out, end);
    }
    return end != NULL;
}

static bool leave_gap(Body *body, PyObject *string, Text text, char *at)
{
    at = write_size(at, text.size, FIX_TEXT, 0, TEXT32);
    Gap *gap = (Gap *)(void *)buffer_extend(&body->gaps, sizeof(Gap));
    if (gap)
        *gap = (Gap){(size_t)(at - body->bytes.data), text, Py_NewRef(string)};
    buffer_used(&body->bytes, at + text.size);
    fetch_pages((uintptr_t)text.data, text.size);
    return gap != NULL;
}

static bool pack_text(Body *body, PyObject *string, size_t limit)
{
    Buffer *out = &body->bytes;
    size_t length = (size_t)PyUnicode_GetLength(string);
    if (length > limit)
        return false;
    if (length >= LONG_TEXT && is_wide(string))
        return pack_wide_text(body, string, length);
    Text text;
    char *at = read_text(string, &text) ? buffer_room(out, MAX_TOKEN_BYTES + text.size) : NULL;
    if (at && length >= MIN_GAP)
        return leave_gap(body, string, text, at);
    if (at)
        buffer_used(out, write_text(at, (Text){0}, text));
    return at != NULL;
}

__attribute__((noinline)) bool pack_value(Body *body, PyObject *value, size_t limit, int depth)
{
    Buffer *out = &body->bytes;
    if (PyDict_CheckExact(value))
        return depth < MAX_DEPTH && pack_map(body, value, limit, depth + 1);
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value))
        return depth < MAX_DEPTH && pack_list(body, value, limit, depth);
    Type type;
    Number number;
    bool is_packed;
    if (PyUnicode_CheckExact(value))
        is_packed = pack_text(body, value, limit);
    else if (read_number(value, &type, &number))
        is_packed = pack_number(out, type, number);
    else
        is_packed = pack_array(body, value, limit, MAX_DEPTH - depth);
    return is_packed && out->size <= limit;
}

__attribute__((noinline)) bool pack_key(Buffer *out, PyObject *key, Text prefix, bool is_top)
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

/* Room for known keys with numbers is made in advance, so that those cost no check and no call. */
static inline bool pack_items(Body *body, const Pair *pair, size_t count, Text prefix, size_t limit,
                              int depth)
{
    Buffer *out = &body->bytes;
    size_t most = count * (2 * MAX_TOKEN_BYTES + prefix.size + sizeof known_keys->name);
    char *at = buffer_room(out, most);
    for (const Pair *end = pair + count; at && pair < end; pair++) {
        PyObject *value = pair->value;
        const KnownKey *known = find_known_key(pair->key);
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
        bool is_packed = (known || pack_key(out, pair->key, prefix, depth == 0)) &&
                         pack_value(body, value, limit, depth);
        at = is_packed ? buffer_room(out, most) : NULL;
    }
    if (at)
        buffer_used(out, at);
    return at && out->size <= limit;
}

/* A group is fetched before it is packed, so that its objects' cache misses overlap. */
static inline bool pack_dict(Body *body, PyObject *map, Text prefix, size_t limit, int depth)
{
    Py_ssize_t left = PyDict_Size(map), position = 0;
    bool is_whole = pack_map_size(&body->bytes, left);
    for (; is_whole && left > 0; left -= GROUP) {
        Pair pairs[GROUP];
        size_t count = (size_t)Py_MIN(left, GROUP);
        for (Pair *pair = pairs; pair < pairs + count; pair++) {
            if (!PyDict_Next(map, &position, &pair->key, &pair->value))
                return false;
            __builtin_prefetch(pair->key);
            __builtin_prefetch(pair->value);
        }
        is_whole = pack_items(body, pairs, count, prefix, limit, depth);
    }
    return is_whole;
}

__attribute__((flatten)) bool pack_map(Body *body, PyObject *map, size_t limit, int depth)
{
    return pack_dict(body, map, (Text){0}, limit, depth);
}

__attribute__((flatten)) bool pack_scoped(Body *body, PyObject *map, Text prefix, size_t limit)
{
    return prefix.size + sizeof known_keys->name <= MAX_KEY_BYTES &&
           pack_dict(body, map, prefix, limit, 0);
}

__attribute__((flatten)) bool pack_pairs(Body *body, const Pair *pairs, int count, size_t limit)
{
    return pack_map_size(&body->bytes, count) &&
           pack_items(body, pairs, (size_t)count, (Text){0}, limit, 0);
}

bool is_plain_key(PyObject *key, Text prefix)
{
    Text name;
    return (!prefix.size && find_known_key(key)) || read_key(key, prefix, true, &name);
}
