/* Cells to JSON lines and CSV, byte for byte as the two sinks in formats/ write them. */
#include "writer.h"

#define LIKELY_CELL_BYTES 40
#define LIKELY_ITEM_BYTES 13

static size_t likely_size(const Rows *rows)
{
    return LIKELY_CELL_BYTES * COUNT(Cell, rows->cells) + rows->text_bytes + rows->text_bytes / 8 +
           LIKELY_ITEM_BYTES * rows->array_items;
}

static inline bool is_number(const Cell *cell)
{
    return cell->type == REAL ? cell->size != 0 : cell->type == SIGNED || cell->type == UNSIGNED;
}

/* Add the bytes that a sink's own Python gives for a rare value, which is given up. */
static bool add_encoded(Buffer *out, PyObject *encode, PyObject *value)
{
    PyObject *encoded = value ? PyObject_CallFunctionObjArgs(encode, value, NULL) : NULL;
    char *bytes;
    Py_ssize_t size;
    bool is_bytes = encoded && PyBytes_AsStringAndSize(encoded, &bytes, &size) == 0;
    if (is_bytes)
        buffer_add(out, bytes, (size_t)size);
    Py_XDECREF(value);
    Py_XDECREF(encoded);
    return is_bytes;
}

static bool add_from_python(Buffer *out, PyObject *encode, Rows *rows, const Cell *cell)
{
    take_gil(rows);
    return add_encoded(out, encode, cell_object(rows, cell, false));
}

/* Do what both formats need first, and give up the GIL if there is much to write. */
static bool begin_encoding(Rows *rows)
{
    Buffer *names = &rows->json_names;
    Key *keys = ITEMS(Key, rows->keys);
    for (Key *key = keys; !rows->has_digits && key < keys + COUNT(Key, rows->keys); key++) {
        key->json_start = (uint32_t)names->size;
        add_json_string(names, key->name);
        buffer_add_byte(names, ':');
        key->json_size = (uint32_t)names->size - key->json_start;
    }
    if (names->has_failed)
        return PyErr_NoMemory();
    share_gil(rows);
    find_digits(rows);
    return true;
}

static bool add_json_items(Buffer *out, const Cell *outer, const Rows *rows);

/* Add anything but a finite number. Return false if that has a NaN or an infinity, now null. */
static inline bool add_json(Buffer *out, const Cell *cell, const Rows *rows)
{
    if (cell->type == LIST || cell->type == MAP)
        return add_json_items(out, cell, rows);
    if (cell->type == STRING)
        add_json_string(out, (Text){cell->text, cell->size});
    else if (cell->type == ARRAY)
        add_json_array(out, &cell->array);
    else if (cell->type == BOOLEAN)
        buffer_add(out, cell->number.bits ? "true" : "false", cell->number.bits ? 4 : 5);
    else
        BUFFER_ADD_LITERAL(out, "null");
    return !is_nonfinite(cell);
}

static bool add_json_items(Buffer *out, const Cell *outer, const Rows *rows)
{
    const Key *keys = ITEMS(Key, rows->keys);
    const char *names = rows->json_names.data;
    bool is_map = outer->type == MAP, is_finite = true;
    char separator = is_map ? '{' : '[';
    FOR_EACH_INSIDE(cell, outer) {
        const Key *key = is_map ? &keys[cell->key] : NULL;
        char *at = buffer_room(out, 1 + (key ? key->json_size : 0) + MAX_DIGITS);
        if (!at)
            return true;
        *at++ = separator;
        separator = ',';
        at = key ? copy_bytes(at, names + key->json_start, key->json_size) : at;
        if (is_number(cell)) {
            buffer_used(out, write_digits(at, cell));
        } else {
            buffer_used(out, at);
            is_finite &= add_json(out, cell, rows);
        }
    }
    if (outer->span == 1)
        buffer_add_byte(out, separator);
    buffer_add_byte(out, is_map ? '}' : ']');
    return is_finite;
}

PyObject *rows_jsonl(Rows *rows, PyObject *encode_row)
{
    Buffer out = buffer_for_python(likely_size(rows), &rows->thread);
    Buffer path = {.thread = &rows->thread};
    bool is_whole = begin_encoding(rows);
    FOR_EACH_ROW(row, rows) {
        if (!is_whole || out.has_failed)
            break;
        size_t start = out.size;
        if (add_json_items(&out, row, rows) || add_nonfinite(&out, rows, row, &path)) {
            buffer_add_byte(&out, '\n');
            claim_ahead(out.data + start, out.size - start);
        } else if (!out.has_failed) {
            out.size = start;
            is_whole = add_from_python(&out, encode_row, rows, row);
        }
    }
    take_gil(rows);
    PyMem_Free(path.data);
    return buffer_finish(&out, is_whole);
}

typedef struct {
    char delimiter, quote;
    PyObject *encode_cell;
    Buffer *json; /* For a cell before it is quoted. */
} Dialect;

static void add_quoted(Buffer *out, Text text, char quote)
{
    buffer_add_byte(out, quote);
    for (const char *found; (found = memchr(text.data, quote, text.size));) {
        size_t size = (size_t)(found - text.data) + 1;
        buffer_add(out, text.data, size);
        buffer_add_byte(out, quote);
        text = (Text){found + 1, text.size - size};
    }
    buffer_add(out, text.data, text.size);
    buffer_add_byte(out, quote);
}

static bool cannot_be_a_formula(const Cell *text)
{
    char first = text->size ? text->text[0] : 'a', lower = first | 0x20;
    return (first >= '0' && first <= '9') || (lower >= 'a' && lower <= 'z');
}

/* Return false if it may have a NaN or an infinity. Python then spells all its floats otherwise. */
static bool add_quoted_json(Buffer *out, Rows *rows, const Cell *cell, Dialect dialect)
{
    Buffer *json = dialect.json;
    json->size = 0;
    if (is_nonfinite(cell) || !add_json(json, cell, rows) || json->has_failed)
        return false;
    if (cell->type != ARRAY && memmem(json->data, json->size, "null", 4))
        return false;
    add_quoted(out, (Text){json->data, json->size}, dialect.quote);
    return true;
}

static bool add_other_cell(Buffer *out, Rows *rows, const Cell *cell, Dialect dialect)
{
    if (cell->type == BOOLEAN)
        buffer_add(out, cell->number.bits ? "True" : "False", cell->number.bits ? 4 : 5);
    else if (cell->type == STRING && cannot_be_a_formula(cell))
        add_quoted(out, (Text){cell->text, cell->size}, dialect.quote);
    else if (cell->type >= ARRAY && add_quoted_json(out, rows, cell, dialect))
        return true;
    else if (cell->type != NOTHING)
        return add_from_python(out, dialect.encode_cell, rows, cell);
    return true;
}

/* A row's cells, by column. A bit for each says which are filled, since most may be empty. */
typedef struct {
    const Cell **cells;
    uint64_t *filled;
    size_t width;
} Line;

/* Where a key's values go: into its column, or else into the last one, which is `_extra`. */
typedef struct {
    size_t column;
    PyObject *held_key; /* NULL if it has a column. */
    Text label;         /* What comes before its number in `_extra`. Empty: ask Python. */
} Place;

#define PLACE_OF(cell) (&places[ITEMS(Key, rows->keys)[(cell)->key].leaf])

static bool add_extra_from_python(Buffer *out, Rows *rows, const Cell *row, const Place *places,
                                  Dialect dialect)
{
    take_gil(rows);
    PyObject *held = PyDict_New();
    FOR_EACH_LEAF(cell, row + 1, row) {
        if (!held || !PLACE_OF(cell)->held_key)
            continue;
        PyObject *value = cell_object(rows, cell, false);
        if (!value || PyDict_SetItem(held, PLACE_OF(cell)->held_key, value) < 0)
            Py_CLEAR(held);
        Py_XDECREF(value);
    }
    return add_encoded(out, dialect.encode_cell, held);
}

static bool add_extra(Buffer *out, Rows *rows, const Cell *row, const Place *places,
                      Dialect dialect)
{
    size_t start = out->size;
    char separator = '{';
    buffer_add_byte(out, dialect.quote);
    FOR_EACH_LEAF(cell, row + 1, row) {
        const Place *place = PLACE_OF(cell);
        if (!place->held_key)
            continue;
        char *at = buffer_room(out, 1 + place->label.size + MAX_DIGITS);
        if (!at)
            return true;
        if (!place->label.size || !is_number(cell)) {
            out->size = start;
            return add_extra_from_python(out, rows, row, places, dialect);
        }
        *at++ = separator;
        separator = ',';
        buffer_used(out, write_digits(copy_bytes(at, place->label.data, place->label.size), cell));
    }
    buffer_add_byte(out, '}');
    buffer_add_byte(out, dialect.quote);
    return true;
}

static inline char *add_delimiters(Buffer *out, size_t count, char delimiter)
{
    char *at = buffer_room(out, count + MAX_DIGITS);
    if (at && count > 1)
        memset(at, delimiter, count);
    else if (at)
        *at = delimiter;
    return at ? at + count : NULL;
}

/* The line is left empty. */
static bool add_line(Buffer *out, Rows *rows, Line line, Dialect dialect)
{
    size_t last = 0;
    for (size_t word = 0; word <= line.width / 64; line.filled[word++] = 0) {
        for (uint64_t bits = line.filled[word]; bits; bits &= bits - 1) {
            size_t column = 64 * word + (size_t)__builtin_ctzll(bits);
            const Cell *cell = line.cells[column];
            char *at = add_delimiters(out, column - last, dialect.delimiter);
            if (!at)
                return true;
            last = column;
            buffer_used(out, is_number(cell) ? write_digits(at, cell) : at);
            if (!is_number(cell) && !add_other_cell(out, rows, cell, dialect))
                return false;
        }
    }
    char *end = add_delimiters(out, line.width - 1 - last, dialect.delimiter);
    if (end)
        buffer_used(out, end);
    return true;
}

static bool read_places(const Rows *rows, PyObject *list, Py_ssize_t width, Place *places)
{
    for (size_t leaf = 0; leaf < COUNT(uint32_t, rows->leaves); leaf++) {
        PyObject *given = PyList_GetItem(list, (Py_ssize_t)leaf);
        Place *place = &places[leaf];
        Py_ssize_t size = 0;
        if (given && PyTuple_Check(given) &&
            !PyArg_ParseTuple(given, "Uy#", &place->held_key, &place->label.data, &size))
            return false;
        place->label.size = (size_t)size;
        place->column = given && !place->held_key ? PyLong_AsSize_t(given) : 0;
        if (!given || place->column >= (size_t)width) {
            PyErr_SetString(PyExc_ValueError, "csv() needs a column for each key");
            return false;
        }
    }
    return true;
}

PyObject *rows_csv(Rows *rows, PyObject *arguments)
{
    PyObject *list;
    Py_ssize_t width, end_size;
    const char *line_end;
    Buffer json = {.thread = &rows->thread};
    Dialect dialect = {.json = &json};
    if (!PyArg_ParseTuple(arguments, "Onccy#O", &list, &width, &dialect.delimiter, &dialect.quote,
                          &line_end, &end_size, &dialect.encode_cell))
        return NULL;
    const Key *keys = ITEMS(Key, rows->keys);
    Place *places = PyMem_Calloc(COUNT(uint32_t, rows->leaves), sizeof *places);
    Line line = {PyMem_Calloc((size_t)width, sizeof *line.cells),
                 PyMem_Calloc((size_t)width / 64 + 1, sizeof *line.filled), (size_t)width};
    bool is_whole = (places && line.cells && line.filled) || PyErr_NoMemory();
    is_whole = is_whole && read_places(rows, list, width, places);
    Buffer out = buffer_for_python(likely_size(rows), &rows->thread);
    is_whole = is_whole && begin_encoding(rows);
    FOR_EACH_ROW(row, rows) {
        if (!is_whole || out.has_failed)
            break;
        bool has_extra = false;
        FOR_EACH_LEAF(cell, row + 1, row) {
            const Place *place = &places[keys[cell->key].leaf];
            if (place->held_key) {
                has_extra = true;
                continue;
            }
            size_t column = place->column;
            line.cells[column] = cell;
            line.filled[column / 64] |= (uint64_t)1 << column % 64;
        }
        size_t start = out.size;
        is_whole = add_line(&out, rows, line, dialect) &&
                   (!has_extra || add_extra(&out, rows, row, places, dialect));
        claim_ahead(out.data + start, out.size - start);
        buffer_add(&out, line_end, (size_t)end_size);
    }
    take_gil(rows);
    PyMem_Free(json.data);
    PyMem_Free(places);
    PyMem_Free(line.cells);
    PyMem_Free(line.filled);
    return buffer_finish(&out, is_whole);
}
