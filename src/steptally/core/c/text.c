/* Cells to JSON lines and CSV, byte for byte as sinks/jsonl.py and sinks/csv.py write them. */
#include "core.h"

#include <math.h>

/* orjson formats all the floats in one call, and both formats copy its digits. So they are the
 * twin's digits too, whatever orjson's version. */
static bool find_digits(Rows *rows)
{
    static PyObject *dumps;
    if (rows->digits)
        return true;
    Cell *cells = ITEMS(Cell, rows->cells), *end = cells + COUNT(Cell, rows->cells);
    Py_ssize_t count = 0, length;
    for (Cell *cell = cells; cell < end; cell++)
        count += cell->type == REAL;
    PyObject *floats = PyList_New(count);
    count = 0;
    for (Cell *cell = cells; floats && cell < end; cell++) {
        if (cell->type != REAL)
            continue;
        PyObject *number = PyFloat_FromDouble(cell->number.real);
        if (!number || PyList_SetItem(floats, count++, number) < 0)
            Py_CLEAR(floats);
    }
    PyObject *digits = call_library(&dumps, "orjson", "dumps", floats);
    char *text;
    if (!digits || PyBytes_AsStringAndSize(digits, &text, &length) < 0) {
        Py_XDECREF(digits);
        return false;
    }
    const char *mark = text, *bracket = text + length - 1;
    for (Cell *cell = cells; cell < end; cell++) {
        if (cell->type != REAL)
            continue;
        cell->text = mark < bracket ? mark + 1 : bracket;
        mark = memchr(cell->text, ',', (size_t)(bracket - cell->text));
        mark = mark ? mark : bracket;
        cell->size = (uint32_t)(mark - cell->text);
    }
    Py_XDECREF(rows->digits);
    rows->digits = digits;
    return true;
}

static inline void add_whole_number(Buffer *out, const Cell *cell)
{
    bool is_negative = cell->type == SIGNED && cell->number.whole < 0;
    uint64_t rest = is_negative ? 0 - cell->number.bits : cell->number.bits;
    char digits[21], *end = digits + sizeof digits, *start = end;
    do
        *--start = (char)('0' + rest % 10);
    while (rest /= 10);
    if (is_negative)
        *--start = '-';
    buffer_add(out, start, (size_t)(end - start));
}

/* Add the bytes that a sink's own Python gives for a rare value. */
static bool add_from_python(Buffer *out, PyObject *encode, const Rows *rows, const Cell *cell)
{
    PyObject *value = cell_object(rows, cell);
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

static void add_json_string(Buffer *out, Text text)
{
    static const char letters[] = {
        ['\b'] = 'b', ['\t'] = 't', ['\n'] = 'n',  ['\f'] = 'f',
        ['\r'] = 'r', ['"'] = '"',  ['\\'] = '\\',
    };
    size_t copied = 0;
    buffer_add_byte(out, '"');
    for (size_t index = 0; index < text.size; index++) {
        unsigned char byte = (unsigned char)text.data[index];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        char escape[] = {
            '\\', 'u', '0', '0', (char)('0' + byte / 16), "0123456789abcdef"[byte % 16]};
        if (letters[byte])
            escape[1] = letters[byte];
        buffer_add(out, text.data + copied, index - copied);
        buffer_add(out, escape, letters[byte] ? 2 : 6);
        copied = index + 1;
    }
    buffer_add(out, text.data + copied, text.size - copied);
    buffer_add_byte(out, '"');
}

/* Return false at a NaN or an infinity, which its row must name under `_nonfinite`. */
static bool add_json(Buffer *out, const Cell *outer, const Key *keys, const char *names)
{
    buffer_add_byte(out, outer->type == MAP ? '{' : '[');
    FOR_EACH_INSIDE(cell, outer) {
        if (cell != outer + 1)
            buffer_add_byte(out, ',');
        if (outer->type == MAP)
            buffer_add(out, names + keys[cell->key].json_start, keys[cell->key].json_size);
        if (cell->type == REAL && isfinite(cell->number.real))
            buffer_add(out, cell->text, cell->size);
        else if (cell->type == SIGNED || cell->type == UNSIGNED)
            add_whole_number(out, cell);
        else if (cell->type == STRING)
            add_json_string(out, (Text){cell->text, cell->size});
        else if (cell->type == NOTHING)
            BUFFER_ADD_LITERAL(out, "null");
        else if (cell->type == BOOLEAN)
            buffer_add(out, cell->number.bits ? "true" : "false", cell->number.bits ? 4 : 5);
        else if (cell->type == REAL || !add_json(out, cell, keys, names))
            return false;
    }
    buffer_add_byte(out, outer->type == MAP ? '}' : ']');
    return true;
}

PyObject *rows_jsonl(Rows *rows, PyObject *encode_row)
{
    Buffer out = {0}, names = {0};
    Key *keys = ITEMS(Key, rows->keys);
    for (Key *key = keys; key < keys + COUNT(Key, rows->keys); key++) {
        key->json_start = (uint32_t)names.size;
        add_json_string(&names, key->name);
        buffer_add_byte(&names, ':');
        key->json_size = (uint32_t)names.size - key->json_start;
    }
    bool is_whole = names.has_failed ? PyErr_NoMemory() != NULL : find_digits(rows);
    FOR_EACH_ROW(row, rows) {
        size_t start = out.size;
        if (is_whole && add_json(&out, row, keys, names.data)) {
            buffer_add_byte(&out, '\n');
        } else if (is_whole) {
            out.size = start;
            is_whole = add_from_python(&out, encode_row, rows, row);
        }
    }
    PyMem_Free(names.data);
    return buffer_finish(&out, is_whole);
}

typedef struct {
    char delimiter, quote;
    PyObject *encode_cell;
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

static inline bool add_csv_cell(Buffer *out, const Rows *rows, const Cell *cell, Dialect dialect)
{
    if (cell->type == REAL && isfinite(cell->number.real))
        buffer_add(out, cell->text, cell->size);
    else if (cell->type == SIGNED || cell->type == UNSIGNED)
        add_whole_number(out, cell);
    else if (cell->type == BOOLEAN)
        buffer_add(out, cell->number.bits ? "True" : "False", cell->number.bits ? 4 : 5);
    else if (cell->type == STRING && cannot_be_a_formula(cell))
        add_quoted(out, (Text){cell->text, cell->size}, dialect.quote);
    else if (cell->type != NOTHING)
        return add_from_python(out, dialect.encode_cell, rows, cell);
    return true;
}

static bool read_places(const Rows *rows, PyObject *list, Py_ssize_t width, size_t *places)
{
    for (size_t leaf = 0; leaf < COUNT(uint32_t, rows->leaves); leaf++) {
        PyObject *place = PyList_GetItem(list, (Py_ssize_t)leaf);
        if (!place || (places[leaf] = PyLong_AsSize_t(place)) >= (size_t)width) {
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
    Dialect dialect;
    if (!PyArg_ParseTuple(arguments, "Onccy#O", &list, &width, &dialect.delimiter, &dialect.quote,
                          &line_end, &end_size, &dialect.encode_cell))
        return NULL;
    const Key *keys = ITEMS(Key, rows->keys);
    size_t *places = PyMem_Calloc(COUNT(uint32_t, rows->leaves), sizeof *places);
    const Cell **line = PyMem_Calloc((size_t)width, sizeof *line);
    if (!places || !line)
        PyErr_NoMemory();
    bool is_whole = places && line && read_places(rows, list, width, places) && find_digits(rows);
    Buffer out = {0};
    FOR_EACH_ROW(row, rows) {
        if (!is_whole)
            break;
        FOR_EACH_LEAF(cell, row + 1, row) {
            line[places[keys[cell->key].leaf]] = cell;
        }
        for (Py_ssize_t column = 0; column < width; column++) {
            if (column)
                buffer_add_byte(&out, dialect.delimiter);
            if (line[column] && is_whole)
                is_whole = add_csv_cell(&out, rows, line[column], dialect);
            line[column] = NULL;
        }
        buffer_add(&out, line_end, (size_t)end_size);
    }
    PyMem_Free(places);
    PyMem_Free(line);
    return buffer_finish(&out, is_whole);
}
