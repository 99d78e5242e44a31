/* What caller.h, writer.h and reader.h share. ../twin.py says what each Python name does. */
#ifndef STEPTALLY_COMMON_H
#define STEPTALLY_COMMON_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* From 3.13 the headers no longer pick these, without which 3.11 and 3.12 refuse a "#" format. */
#if PY_VERSION_HEX >= 0x030D0000
#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT
#define Py_BuildValue _Py_BuildValue_SizeT
PyAPI_FUNC(int) PyArg_ParseTuple(PyObject *, const char *, ...);
PyAPI_FUNC(PyObject *) Py_BuildValue(const char *, ...);
#endif
/* The macros of 3.11 count references to None too. Later Pythons never take those away again, and
 * 3.14 breaks once the count overflows. The functions of these names do it right. */
#if PY_VERSION_HEX < 0x030C0000
#undef Py_NewRef
#undef Py_XNewRef
#endif
#include <structmember.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "records are little-endian; the Python twin serves other processors"
#endif

#pragma GCC visibility push(hidden)

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define LINE_BYTES 64 /* Of the processor's cache. */
#define CLAIM_AHEAD_BYTES 4096

/* Memory that rows are written to was last read by another core. Asking for its lines early spares
 * a later row the wait. */
static inline void claim_ahead(const char *row, size_t size)
{
    const char *start = row + CLAIM_AHEAD_BYTES;
    for (const char *line = start; line < start + Py_MIN(size, CLAIM_AHEAD_BYTES);
         line += LINE_BYTES)
#ifdef __x86_64__
        __asm__("prefetchw (%0)" : : "r"(line)); /* Else compilers prefetch only to read. */
#else
        __builtin_prefetch(line, 1);
#endif
}

#define PAGE_BYTES 4096
#define FETCHED_PAGES 16
#define FETCHED_BYTES_A_PAGE 512

/* The processor fetches ahead by itself only within a page, and only after some misses there. This
 * starts it on the first pages of a long run of bytes, all at once. Any address is harmless. */
static inline void fetch_pages(uintptr_t start, size_t size)
{
    size = Py_MIN(size, FETCHED_PAGES * PAGE_BYTES);
    for (size_t page = -start % PAGE_BYTES; page + FETCHED_BYTES_A_PAGE < size; page += PAGE_BYTES)
        for (size_t line = 0; line < FETCHED_BYTES_A_PAGE; line += LINE_BYTES)
            __builtin_prefetch((const void *)(start + page + line), 0, 2);
}

/* Records, as ../records.py describes them. */

enum { KIND_ROW, KIND_COLUMNS, KIND_MARK, KIND_RESERVED = 7, KIND_COUNT };

typedef struct {
    uint32_t size, map_size, rows;
    uint16_t stream;
    uint8_t kind, has_root;
    int64_t step;
    double time;
    int64_t root_step;
} Head;

_Static_assert(sizeof(Head) == 40, "records.HEAD has no padding");

#define MAX_STEP INT64_MAX
#define MIN_ROW_WEIGHT ((size_t)128)
#define MAX_BATCH_ROWS 4096
#define MAX_PLAIN_BYTES ((size_t)1 << 20) /* A larger map is left to Python, at both ends. */

/* msgpack's type bytes. A text's, list's or map's longer sizes follow its first. */
// clang-format off
enum {
    FIX_MAP = 0x80, FIX_LIST = 0x90, FIX_TEXT = 0xa0, NIL = 0xc0, NO = 0xc2, YES = 0xc3,
    EXTENSION8 = 0xc7, EXTENSION16 = 0xc8,
    FLOAT64 = 0xcb, UINT8 = 0xcc, UINT64 = 0xcf, INT8 = 0xd0, INT64 = 0xd3,
    TEXT8 = 0xd9, TEXT16 = 0xda, TEXT32 = 0xdb, LIST16 = 0xdc, MAP16 = 0xde, FIX_NEGATIVE = 0xe0,
};
// clang-format on

/* What a map has in the place of an array. A uint64 for each axis follows. */
typedef struct __attribute__((packed)) {
    uint8_t extension;
    uint64_t start;
    char order, kind, item_size; /* As numpy spells a dtype: "<f4". */
} Reference;

#define ARRAY_EXTENSION 1

typedef struct {
    const char *data;
    size_t size;
} Text;

typedef enum { NOTHING, BOOLEAN, SIGNED, UNSIGNED, REAL, STRING, ARRAY, LIST, MAP } Type;

typedef union {
    double real;
    int64_t whole;
    uint64_t bits;
} Number;

/* A growing run of bytes. After a failed allocation it takes nothing more, and says so. */

typedef struct {
    char *data;
    size_t size, capacity;
    bool has_failed;
    PyObject *owner;        /* The bytearray that has the data, if Python is to get it. */
    PyThreadState **thread; /* Where its encoder notes that it has given up the GIL. */
} Buffer;

bool buffer_grow(Buffer *buffer, size_t more);
Buffer buffer_for_python(size_t likely_size, PyThreadState **thread);
PyObject *buffer_finish(Buffer *buffer, bool is_whole); /* Returns the bytearray, or frees it. */

/* Return where up to `size` bytes can be written, before a call to `buffer_used`. */
static inline char *buffer_room(Buffer *buffer, size_t size)
{
    if (__builtin_expect(buffer->capacity - buffer->size <= size, 0) && !buffer_grow(buffer, size))
        return NULL;
    return buffer->data + buffer->size;
}

static inline void buffer_used(Buffer *buffer, const char *end)
{
    buffer->size = (size_t)(end - buffer->data);
}

static inline char *buffer_extend(Buffer *buffer, size_t size)
{
    char *room = buffer_room(buffer, size);
    buffer->size += room ? size : 0;
    return room;
}

/* Most copies are a few bytes, for which a call to memcpy costs more than the copy. */
static inline char *copy_bytes(char *to, const char *from, size_t size)
{
    if (size > 32) {
        memcpy(to, from, size);
    } else if (size >= 16) {
        memcpy(to, from, 16);
        memcpy(to + size - 16, from + size - 16, 16);
    } else if (size >= 8) {
        memcpy(to, from, 8);
        memcpy(to + size - 8, from + size - 8, 8);
    } else if (size >= 4) {
        memcpy(to, from, 4);
        memcpy(to + size - 4, from + size - 4, 4);
    } else if (size) {
        to[0] = from[0];
        to[size / 2] = from[size / 2];
        to[size - 1] = from[size - 1];
    }
    return to + size;
}

static inline void buffer_add(Buffer *buffer, const void *data, size_t size)
{
    char *to = buffer_extend(buffer, size);
    if (to)
        copy_bytes(to, data, size);
}

static inline void buffer_add_byte(Buffer *buffer, int byte)
{
    char *to = buffer_extend(buffer, 1);
    if (to)
        *to = (char)byte;
}

#define ITEMS(type, buffer) ((type *)(void *)(buffer).data)
#define COUNT(type, buffer) ((buffer).size / sizeof(type))
#define BUFFER_ADD_LITERAL(buffer, literal) buffer_add(buffer, literal, sizeof(literal) - 1)

/* module.c */
extern PyTypeObject *QueueType, *AppenderType, *RowsType;
PyObject *call_library(PyObject **cached, const char *module, const char *name, PyObject *argument);
void free_instance(PyObject *self);

/* strings.c */
/* It needs room for four bytes a code, and returns NULL at a surrogate. It hardly waits for memory,
 * so meanwhile it brings the lines after `*wanted` into the cache, and moves that address on. */
char *write_utf8(char *at, const Py_UCS4 *codes, size_t count, uintptr_t *wanted);
bool is_utf8(Text text);
void add_json_string(Buffer *out, Text text);

/* events.c */
uint32_t masked_crc(const void *data, size_t size);

/* numbers.c */
/* How a number lies in memory. */
typedef struct {
    Type type;
    size_t size;
} Layout;

Type type_of_kind(int numpy_kind); /* NOTHING unless it is a kind of number. */
bool layout_of(int struct_code, Layout *layout);
bool view_numbers(PyObject *array, int flags, Py_buffer *view, char *code, Layout *layout);
double from_half(uint16_t half);
bool read_numpy_scalar(PyObject *value, Type *type, Number *number);
PyObject *learn_scalar(PyObject *module, PyObject *arguments);
PyObject *number_object(Type type, Number number);

static inline Number read_raw(Layout layout, const char *source)
{
    Number number = {0};
    if (layout.size == sizeof number) {
        memcpy(&number, source, sizeof number);
    } else if (layout.type == REAL && layout.size == sizeof(float)) {
        float single;
        memcpy(&single, source, sizeof single);
        number.real = single;
    } else {
        for (size_t index = layout.size; index--;)
            number.bits = number.bits << 8 | (unsigned char)source[index];
        unsigned unused_bits = 64 - 8 * (unsigned)layout.size;
        if (layout.type == SIGNED)
            number.whole = (int64_t)(number.bits << unused_bits) >> unused_bits;
        if (layout.type == REAL)
            number.real = from_half((uint16_t)number.bits);
    }
    return number;
}

#pragma GCC visibility pop
#endif
