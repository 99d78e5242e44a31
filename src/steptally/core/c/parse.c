/* Records to cells. Nothing in the bytes is trusted here, so the encoders can trust the cells. */
#include "writer.h"

#define MAX_DEPTH 72 /* A little past the deepest row that is accepted. */
#define TEXT(literal) ((Text){literal, sizeof(literal) - 1})

typedef struct {
    const unsigned char *at, *end; /* In the map. */
    size_t array_start, array_end; /* The arrays that are still to come, counted from `end`. */
} Reader;

static inline bool read_big_endian(Reader *reader, size_t size, uint64_t *value)
{
    if ((size_t)(reader->end - reader->at) < size)
        return damaged();
    *value = 0;
    if (size == 8) {
        memcpy(value, reader->at, 8);
        *value = __builtin_bswap64(*value);
    } else {
        for (size_t index = 0; index < size; index++)
            *value = *value << 8 | reader->at[index];
    }
    reader->at += size;
    return true;
}

/* Arrays come in the order of their references, so a small record cannot stand for a huge row. */
__attribute__((noinline)) static bool read_array(Reader *reader, size_t width, Array *array)
{
    Reference reference;
    uint64_t size; /* It leaves out the extension's own byte. */
    if (!read_big_endian(reader, width, &size) || ++size > (size_t)(reader->end - reader->at) ||
        size <= sizeof reference || (size - sizeof reference) % 8 ||
        size > sizeof reference + 8 * MAX_DEPTH)
        return damaged();
    memcpy(&reference, reader->at, sizeof reference);
    Type type = type_of_kind(reference.kind);
    *array = (Array){
        .values = (const char *)reader->end + reader->array_start,
        .shape = (const char *)reader->at + sizeof reference,
        .axes = (uint8_t)((size - sizeof reference) / 8),
        .type = (uint8_t)type,
        .item_size = (uint8_t)(reference.item_size - '0'),
    };
    reader->at += size;
    const char *sizes = type == NOTHING   ? ""
                        : type == BOOLEAN ? "1"
                        : type == REAL    ? "248"
                                          : "1248";
    if (reference.extension != ARRAY_EXTENSION || reference.start != reader->array_start ||
        reference.order == '>' || !memchr(sizes, reference.item_size, strlen(sizes)))
        return damaged();
    size_t bytes = array->item_size;
    for (int axis = 0; axis < array->axes; axis++)
        if (__builtin_mul_overflow(bytes, axis_length(array, axis), &bytes))
            return damaged();
    if (bytes > reader->array_end - reader->array_start || (!bytes && array->axes > 1))
        return damaged();
    reader->array_start += bytes;
    array->count = (uint32_t)(bytes / array->item_size);
    array->has_nonfinite = has_nonfinite(array);
    return true;
}

/* Read one value, or the start of a list or a map, whose length goes in `size`. */
__attribute__((always_inline)) static inline bool read_token(Reader *reader, Cell *cell)
{
    uint64_t byte, size = 0;
    if (!read_big_endian(reader, 1, &byte))
        return false;
    bool is_read = true;
    if (byte == FLOAT64) {
        cell->type = REAL;
        return read_big_endian(reader, 8, &cell->number.bits);
    } else if (byte >= FIX_MAP && byte < NIL) {
        cell->type = byte >= FIX_TEXT ? STRING : byte >= FIX_LIST ? LIST : MAP;
        size = byte & (byte >= FIX_TEXT ? 31 : 15);
    } else if (byte < FIX_MAP || byte >= FIX_NEGATIVE) {
        cell->type = SIGNED;
        cell->number.whole = (int8_t)byte;
    } else if (byte == NIL || byte == NO || byte == YES) {
        cell->type = byte == NIL ? NOTHING : BOOLEAN;
        cell->number.bits = byte == YES;
    } else if (byte >= UINT8 && byte <= INT64) {
        unsigned width = 1u << (byte & 3), unused_bits = 64 - 8 * width;
        cell->type = byte >= INT8 ? SIGNED : UNSIGNED;
        is_read = read_big_endian(reader, width, &cell->number.bits);
        if (cell->type == SIGNED)
            cell->number.whole = (int64_t)(cell->number.bits << unused_bits) >> unused_bits;
    } else if (byte >= TEXT8 && byte <= TEXT32) {
        cell->type = STRING;
        is_read = read_big_endian(reader, 1u << (byte - TEXT8), &size);
    } else if (byte >= LIST16) {
        cell->type = byte >= MAP16 ? MAP : LIST;
        is_read = read_big_endian(reader, 2u << (byte & 1), &size);
    } else if (byte == EXTENSION8 || byte == EXTENSION16) {
        cell->type = ARRAY;
        return read_array(reader, byte == EXTENSION8 ? 1 : 2, &cell->array);
    } else {
        return damaged();
    }
    if (!is_read || size > (size_t)(reader->end - reader->at))
        return damaged();
    cell->size = (uint32_t)size;
    if (cell->type == STRING) {
        cell->text = (const char *)reader->at;
        reader->at += size;
    }
    return true;
}

static inline bool read_name(Reader *reader, Text *name)
{
    size_t left = (size_t)(reader->end - reader->at);
    size_t short_size = left ? (size_t)*reader->at - FIX_TEXT : 0;
    if (short_size < 32 && short_size < left) { /* As nearly every key is. */
        *name = (Text){(const char *)reader->at + 1, short_size};
        reader->at += 1 + short_size;
        return true;
    }
    Cell token = {0};
    if (!read_token(reader, &token) || token.type != STRING)
        return damaged();
    *name = (Text){token.text, token.size};
    return true;
}

static uint32_t look_up_key(Rows *rows, uint32_t parent, Text name)
{
    PyObject *label = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(sizeof parent + name.size));
    if (!label)
        return NO_KEY;
    memcpy(PyBytes_AsString(label), &parent, sizeof parent);
    memcpy(PyBytes_AsString(label) + sizeof parent, name.data, name.size);
    PyObject *known = PyDict_GetItem(rows->key_lookup, label);
    uint32_t index = (uint32_t)(known ? PyLong_AsSize_t(known) : COUNT(Key, rows->keys));
    if (!known) {
        Key key = {.name = name, .parent = parent, .next = NO_KEY, .leaf = NO_KEY};
        buffer_add(&rows->keys, &key, sizeof key);
        PyObject *number = rows->keys.has_failed ? PyErr_NoMemory() : PyLong_FromSize_t(index);
        if (!number || !(is_utf8(name) || damaged()) ||
            PyDict_SetItem(rows->key_lookup, label, number) < 0)
            index = NO_KEY;
        Py_XDECREF(number);
    }
    Py_DECREF(label);
    return index;
}

static inline bool is_same(Text one, Text other)
{
    if (one.size != other.size || one.data == other.data)
        return one.size == other.size;
    if (one.size < 8 || one.size > 16)
        return !memcmp(one.data, other.data, one.size);
    size_t tail = one.size - 8; /* Two comparisons of a fixed size need no call. */
    return !memcmp(one.data, other.data, 8) && !memcmp(one.data + tail, other.data + tail, 8);
}

/* Return the key's index, or NO_KEY with an exception set. */
static inline uint32_t find_key(Rows *rows, uint32_t parent, Text name)
{
    uint32_t last = rows->last_key;
    uint32_t index = last == NO_KEY ? NO_KEY : ITEMS(Key, rows->keys)[last].next;
    const Key *guess = index == NO_KEY ? NULL : &ITEMS(Key, rows->keys)[index];
    if (!guess || guess->parent != parent || !is_same(guess->name, name)) {
        index = look_up_key(rows, parent, name);
        if (last != NO_KEY)
            ITEMS(Key, rows->keys)[last].next = index;
    }
    return rows->last_key = index;
}

/* The cell stays where it is only until the next one is added. */
static inline Cell *add_cell(Rows *rows, uint32_t key)
{
    Cell *cell = (Cell *)(void *)buffer_extend(&rows->cells, sizeof *cell);
    if (!cell)
        return (Cell *)(void *)PyErr_NoMemory();
    *cell = (Cell){.key = key, .span = 1};
    return cell;
}

/* `is_flat`: it is outside any list, so flat formats have a column or a tag for it. */
static inline bool finish_cell(Rows *rows, Cell *cell, bool is_flat)
{
    Key *key =
        is_flat && (cell->type != MAP || !cell->size) ? ITEMS(Key, rows->keys) + cell->key : NULL;
    if (key && key->leaf == NO_KEY) {
        key->leaf = (uint32_t)COUNT(uint32_t, rows->leaves);
        buffer_add(&rows->leaves, &cell->key, sizeof cell->key);
        if (rows->leaves.has_failed)
            return PyErr_NoMemory();
    }
    if (key)
        key->types |= 1u << cell->type;
    if (is_nonfinite(cell) && !rows->first_nonfinite)
        rows->first_nonfinite = COUNT(Cell, rows->cells) - 1;
    if (cell->type == ARRAY)
        rows->array_items += cell->array.count;
    if (cell->type != STRING)
        return true;
    rows->text_bytes += cell->size;
    return is_utf8((Text){cell->text, cell->size}) || damaged();
}

static void close_cell(Rows *rows, size_t index)
{
    ITEMS(Cell, rows->cells)[index].span = (uint32_t)(COUNT(Cell, rows->cells) - index);
}

static bool parse_contents(Rows *rows, Reader *reader, Cell outer, bool is_flat, int depth)
{
    if (depth > MAX_DEPTH)
        return damaged();
    is_flat &= outer.type == MAP;
    for (uint32_t left = outer.size; left; left--) {
        uint32_t key = NO_KEY;
        Text name;
        if (outer.type == MAP &&
            (!read_name(reader, &name) || (key = find_key(rows, outer.key, name)) == NO_KEY))
            return false;
        Cell *cell = add_cell(rows, key);
        if (!cell || !read_token(reader, cell) || !finish_cell(rows, cell, is_flat))
            return false;
        if (cell->type == LIST || cell->type == MAP) {
            size_t index = COUNT(Cell, rows->cells) - 1;
            if (!parse_contents(rows, reader, *cell, is_flat, depth + 1))
                return false;
            close_cell(rows, index);
        }
    }
    return true;
}

static inline bool add_number(Rows *rows, Text name, Type type, Number number)
{
    uint32_t key = find_key(rows, NO_KEY, name);
    Cell *cell = key == NO_KEY ? NULL : add_cell(rows, key);
    if (!cell)
        return false;
    cell->type = (uint8_t)type;
    cell->number = number;
    return finish_cell(rows, cell, true);
}

/* The row's own cell has the number of its stamps as its size. */
static bool begin_row(Rows *rows, const Head *head, int64_t step)
{
    Cell *row = add_cell(rows, NO_KEY);
    if (!row)
        return false;
    row->type = MAP;
    row->size = head->has_root ? 3 : 2;
    if (row == ITEMS(Cell, rows->cells))
        rows->first_step = step;
    if (step > rows->highest_step)
        rows->highest_step = step;
    if (head->time > rows->latest_time)
        rows->latest_time = head->time;
    return add_number(rows, TEXT("iter"), SIGNED, (Number){.whole = step}) &&
           add_number(rows, TEXT("_time"), REAL, (Number){.real = head->time}) &&
           (!head->has_root ||
            add_number(rows, TEXT("_root_iter"), SIGNED, (Number){.whole = head->root_step}));
}

typedef struct {
    Text name;
    Layout layout;
    const char *values;
} Column;

/* Read the names and codes, and find each array. The column of steps is not among `columns`. */
static bool read_columns(Reader *reader, uint32_t count, size_t rows, Text arrays, Buffer *columns,
                         const char **steps)
{
    while (count--) {
        Text name, code;
        if (!read_name(reader, &name) || !read_name(reader, &code) || code.size != 1)
            return damaged();
        Column column = {.name = name, .values = arrays.data};
        if (!layout_of(code.data[0], &column.layout) || arrays.size < rows * column.layout.size)
            return damaged();
        size_t size = rows * column.layout.size;
        arrays = (Text){arrays.data + size, arrays.size - size};
        if (code.data[0] == 'q' && name.size == 4 && !memcmp(name.data, "iter", 4))
            *steps = column.values;
        else
            buffer_add(columns, &column, sizeof column);
    }
    if (columns->has_failed)
        return PyErr_NoMemory();
    return (columns->size && !arrays.size) || damaged();
}

static bool parse_columns(Rows *rows, const Head *head, Reader *reader, uint32_t count)
{
    Text arrays = {(const char *)reader->end, reader->array_end};
    Buffer columns = {0};
    const char *steps = NULL;
    bool is_whole = read_columns(reader, count, head->rows, arrays, &columns, &steps);
    for (size_t row = 0; is_whole && row < head->rows; row++) {
        size_t index = COUNT(Cell, rows->cells);
        Number step = {.bits = (uint64_t)head->step + row};
        if (steps)
            memcpy(&step, steps + 8 * row, 8);
        is_whole = begin_row(rows, head, step.whole);
        for (size_t at = 0; is_whole && at < COUNT(Column, columns); at++) {
            const Column *column = &ITEMS(Column, columns)[at];
            Number number = read_raw(column->layout, column->values + row * column->layout.size);
            is_whole = add_number(rows, column->name, column->layout.type, number);
        }
        if (is_whole)
            close_cell(rows, index);
    }
    PyMem_Free(columns.data);
    return is_whole;
}

bool parse_record(Rows *rows, const Head *head, const char *body)
{
    Reader reader = {(const unsigned char *)body, (const unsigned char *)body + head->map_size, 0,
                     head->size - sizeof *head - head->map_size};
    Cell map = {.key = NO_KEY};
    if (!read_token(&reader, &map) || map.type != MAP || !head->rows)
        return damaged();
    if (head->kind == KIND_COLUMNS)
        return parse_columns(rows, head, &reader, map.size);
    size_t index = COUNT(Cell, rows->cells);
    if (!begin_row(rows, head, head->step) || !parse_contents(rows, &reader, map, true, 0))
        return false;
    close_cell(rows, index);
    return reader.at == reader.end || damaged();
}
