/* The rows of a CSV with more columns, byte for byte as formats/csv/file.py rewrites them.
 *
 * Both functions take a block's rows up to the first that is not whole, or whose `_extra` cell is
 * anything but empty or a flat object of finite numbers, as steptally spells that. */
#include "reader.h"

#define QUOTE '"'
#define MAX_NUMBER_BYTES 24
#define UNKNOWN SIZE_MAX

/* One item of an `_extra` cell. The next row mostly has the same key in the same position. */
typedef struct {
    Text key, number;
    size_t place; /* Among the new columns. */
} Item;

typedef struct {
    const char *start, *cells_end, *end; /* Its line end lies between the last two. */
} Line;

static bool has_odd_quotes(const char *at, const char *end)
{
    unsigned char count = 0;
    for (at = memchr(at, QUOTE, (size_t)(end - at)); at && at < end; at++)
        count = (unsigned char)(count + (*at == QUOTE));
    return count % 2;
}

/* Find the record after this one. A line end between quotes is part of its cell. */
static bool next_line(Line *line, const char *block_end)
{
    const char *at = line->end, *newline;
    bool is_quoted = false;
    do {
        if (!(newline = memchr(at, '\n', (size_t)(block_end - at))))
            return false;
        is_quoted ^= has_odd_quotes(at, newline);
        at = newline + 1;
    } while (is_quoted);
    *line = (Line){line->end, newline - (newline > line->end && newline[-1] == '\r'), at};
    return true;
}

static inline bool are_eight_digits(const char *at)
{
    uint64_t word, ones = UINT64_MAX / 255;
    memcpy(&word, at, sizeof word);
    word ^= '0' * ones;
    return !((word | (word + 6 * ones)) & 0xf0 * ones);
}

/* Skip one digit or more, or return NULL. The byte at `end` is no digit. */
static inline const char *skip_digits(const char *start, const char *end)
{
    const char *at = start;
    while (end - at >= 8 && are_eight_digits(at))
        at += 8;
    while (*at >= '0' && *at <= '9')
        at++;
    return at > start ? at : NULL;
}

static const char *skip_number(const char *at, const char *end)
{
    at += *at == '-';
    at = *at == '0' ? at + 1 : skip_digits(at, end);
    if (at && *at == '.')
        at = skip_digits(at + 1, end);
    if (at && *at == 'e')
        at = skip_digits(at + 1 + (at[1] == '-' || at[1] == '+'), end);
    return at;
}

/* A cell with the word null in it has its numbers spelled in another way. */
static bool is_plain_key(Text key)
{
    for (size_t index = 0; index < key.size; index++)
        if ((unsigned char)key.data[index] < ' ' || key.data[index] == '\\' ||
            (key.size - index >= 4 && !memcmp(key.data + index, "null", 4)))
            return false;
    return is_utf8(key);
}

/* Read `""key"":` at `at`, and return what follows it, or NULL. */
static const char *read_key(const char *at, const char *end, Item *item)
{
    if (end - at < 2 || memcmp(at, "\"\"", 2))
        return NULL;
    at += 2;
    const char *after = memchr(at, QUOTE, (size_t)(end - at));
    if (!after || end - after < 3 || memcmp(after, "\"\":", 3))
        return NULL;
    Text key = {at, (size_t)(after - at)};
    if (!item->key.data || key.size != item->key.size || memcmp(at, item->key.data, key.size)) {
        if (!is_plain_key(key))
            return NULL;
        *item = (Item){.key = key, .place = UNKNOWN};
    }
    return after + 3;
}

/* Read the items of the line's last cell, and return the delimiter before that cell, or NULL. */
static const char *read_last_cell(Line line, char delimiter, Buffer *items, size_t *count)
{
    const char *end = line.cells_end - 2, *brace = NULL;
    *count = 0;
    if (line.cells_end > line.start && line.cells_end[-1] == delimiter)
        return line.cells_end - 1;
    if (line.cells_end - line.start < 5 || memcmp(end, "}\"", 2))
        return NULL;
    for (const char *at = line.start + 2; (at = memchr(at, '{', (size_t)(end - at))); at++)
        brace = at;
    if (!brace || brace[-1] != QUOTE || brace[-2] != delimiter)
        return NULL;
    for (const char *at = brace; at < end; ++*count) {
        if (*count == COUNT(Item, *items))
            buffer_add(items, &(Item){0}, sizeof(Item));
        if (items->has_failed)
            return NULL;
        Item *item = ITEMS(Item, *items) + *count;
        const char *number = read_key(at + 1, end, item);
        at = number ? skip_number(number, end) : NULL;
        if (!at || at - number > MAX_NUMBER_BYTES || (at < end && *at != ','))
            return NULL;
        item->number = (Text){number, (size_t)(at - number)};
    }
    return brace - 2;
}

static PyObject *key_of(const Item *item)
{
    return PyUnicode_DecodeUTF8(item->key.data, (Py_ssize_t)item->key.size, NULL);
}

static bool note_keys(PyObject *keys, Item *item, size_t count)
{
    for (Item *end = item + count; item < end; item++) {
        if (item->place != UNKNOWN)
            continue;
        PyObject *key = key_of(item);
        bool is_noted = key && PyDict_SetItem(keys, key, Py_None) == 0;
        Py_XDECREF(key);
        if (!is_noted)
            return false;
        item->place = 0;
    }
    return true;
}

PyObject *csv_held_keys(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *block;
    Py_ssize_t size;
    char delimiter;
    if (!PyArg_ParseTuple(arguments, "cy#", &delimiter, &block, &size))
        return NULL;
    PyObject *keys = PyDict_New();
    Buffer items = {0};
    const char *taken = block;
    size_t count;
    for (Line line = {.end = block}; keys && next_line(&line, block + size); taken = line.end) {
        if (!read_last_cell(line, delimiter, &items, &count))
            break;
        if (!note_keys(keys, ITEMS(Item, items), count))
            Py_CLEAR(keys);
    }
    PyMem_Free(items.data);
    return keys ? Py_BuildValue("nN", (Py_ssize_t)(taken - block), keys) : NULL;
}

/* Say whether each item has a column. An exception may be set if not. */
static bool find_places(PyObject *places, size_t added, Item *item, size_t count)
{
    for (Item *end = item + count; item < end; item++) {
        PyObject *key = item->place == UNKNOWN ? key_of(item) : NULL;
        PyObject *place = key ? PyDict_GetItemWithError(places, key) : NULL;
        Py_XDECREF(key);
        if (place)
            item->place = PyLong_AsSize_t(place);
        if (item->place >= added)
            return false;
    }
    return true;
}

/* An insertion sort, since they mostly come in order. It keeps a repeated key's values in order. */
static void sort_by_place(Item *items, size_t count)
{
    for (size_t next = 1; next < count; next++)
        for (size_t at = next; at && items[at - 1].place > items[at].place; at--) {
            Item earlier = items[at - 1];
            items[at - 1] = items[at];
            items[at] = earlier;
        }
}

static char *write_cells(char *at, char delimiter, size_t added, Item *items, size_t count)
{
    size_t begun = 0;
    sort_by_place(items, count);
    for (const Item *item = items; item < items + count; item++) {
        if (item + 1 < items + count && item[1].place == item->place)
            continue; /* The last value of a key wins. */
        for (; begun <= item->place; begun++)
            *at++ = delimiter;
        at = copy_bytes(at, item->number.data, item->number.size);
    }
    return (char *)memset(at, delimiter, added - begun) + added - begun;
}

PyObject *csv_widened(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *block;
    Py_ssize_t size;
    unsigned short added;
    PyObject *places;
    char delimiter;
    if (!PyArg_ParseTuple(arguments, "cHOy#", &delimiter, &added, &places, &block, &size))
        return NULL;
    Buffer items = {0}, out = buffer_for_python((size_t)size + (size_t)size / 2, NULL);
    const char *taken = block;
    for (Line line = {.end = block}; next_line(&line, block + size); taken = line.end) {
        size_t count = 0;
        const char *kept_end =
            places == Py_None ? line.cells_end : read_last_cell(line, delimiter, &items, &count);
        if (!kept_end || !find_places(places, added, ITEMS(Item, items), count))
            break;
        char *at = buffer_room(&out, (size_t)(line.end - line.start) + added);
        if (!at)
            break;
        at = copy_bytes(at, line.start, (size_t)(kept_end - line.start));
        at = write_cells(at, delimiter, added, ITEMS(Item, items), count);
        buffer_used(&out, copy_bytes(at, line.cells_end, (size_t)(line.end - line.cells_end)));
    }
    PyMem_Free(items.data);
    PyObject *lines = buffer_finish(&out, !PyErr_Occurred());
    return lines ? Py_BuildValue("nN", (Py_ssize_t)(taken - block), lines) : NULL;
}
