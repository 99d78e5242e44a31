/* Reading: JSON lines as columns. It vouches for a whole block of lines, or leaves it to Python.
 *
 * A block ends in a line feed, at which every scan stops, so only a read of a word checks a bound.
 */
#include "reader.h"

#include <math.h>
#include <stdlib.h>

#define MAX_DEPTH 64
#define MAX_FIVES 27 /* The highest power of five in 64 bits. */
#define NO_FIELD UINT32_MAX
#define IS_DIGIT(at) ((unsigned)(*(at) - '0') < 10)

typedef unsigned __int128 Wide;

typedef struct {
    Type type; /* STRING stands for anything that is left to orjson. */
    uint32_t row;
    union {
        Number number;
        Text text;
    };
} Value;

typedef struct {
    Text name; /* As it is spelled, without the keys above it. */
    PyObject *path;
    uint32_t parent, next;     /* `next` followed it last time, and is the first guess. */
    uint32_t seen_in, null_in; /* Rows, counted from 1. */
    bool is_wanted, is_leaf;
    Buffer values;
} Field;

typedef struct {
    const char *at, *end;
    PyObject *wanted, *lookup;
    Buffer fields;
    uint32_t rows, first, last;
    int is_trusting; /* The spelling of a list of numbers is not checked here. */
} Scan;

#define FIELD(scan, index) (&ITEMS(Field, (scan)->fields)[index])

static inline bool skip(Scan *scan, char expected)
{
    while (*scan->at == ' ')
        scan->at++;
    bool is_there = *scan->at == expected;
    scan->at += is_there;
    return is_there;
}

/* From after the opening quote. */
static bool scan_string(Scan *scan, Text *inside)
{
    const char *at = inside->data = scan->at;
    for (; *at != '"'; at++) {
        if ((unsigned char)*at < ' ')
            return false;
        if (*at != '\\')
            continue;
        if (!*++at || !strchr("\"\\/bfnrtu", *at))
            return false;
        if (*at == 'u' && strspn(at + 1, "0123456789abcdefABCDEF") < 4)
            return false;
    }
    inside->size = (size_t)(at - inside->data);
    scan->at = at + 1;
    return true;
}

/* Return digits / 10**decimals, by exact integer division by 5**decimals. The quotient has ten bits
 * to spare, and its last is a sticky bit for the remainder, so it rounds correctly. */
static double divide_exactly(uint64_t digits, int decimals)
{
    static uint64_t fives[MAX_FIVES + 1], inverses[MAX_FIVES + 1];
    for (int power = 0; !inverses[MAX_FIVES]; power++) {
        uint64_t five = fives[power] = power ? 5 * fives[power - 1] : 1;
        inverses[power] = (uint64_t)((((Wide)1 << 127) - 1) / (five << __builtin_clzll(five)));
    }
    int up = __builtin_clzll(digits), down = __builtin_clzll(fives[decimals]);
    /* Multiplying by the inverse is quicker than dividing, and falls short by one at most. */
    uint64_t divisor = fives[decimals] << down;
    uint64_t quotient = (uint64_t)((Wide)(digits << up) * inverses[decimals] >> 65);
    Wide remainder = ((Wide)(digits << up) << 62) - (Wide)quotient * divisor;
    quotient += remainder >= divisor;
    quotient |= remainder != 0 && remainder != divisor;
    Number scale = {.bits = (uint64_t)(1023 + down - up - 62 - decimals) << 52};
    return (double)(int64_t)quotient * scale.real;
}

/* Append a fraction's digits to `digits`, eight at a time in one word (SWAR). Return their end. */
static inline const char *scan_fraction(const char *at, const char *end, uint64_t *digits)
{
    const uint64_t each = 0x0101010101010101;
    for (uint64_t word; end - at >= 8; at += 8) {
        memcpy(&word, at, sizeof word);
        word ^= '0' * each;
        if ((word | (word + 6 * each)) & 0xf0 * each)
            break;
        word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ff;
        word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffff;
        *digits = *digits * 100000000 + (uint32_t)(word * 10000 + (word >> 32));
    }
    for (; IS_DIGIT(at); at++)
        *digits = 10 * *digits + (uint64_t)(*at - '0');
    return at;
}

static inline bool scan_number(Scan *scan, Value *value, bool is_wanted)
{
    const char *start = scan->at, *first = start + (*start == '-'), *at = first, *point = NULL;
    uint64_t digits = 0;
    for (; IS_DIGIT(at); at++)
        digits = 10 * digits + (uint64_t)(*at - '0');
    if (at == first || (*first == '0' && at > first + 1))
        return false;
    if (*at == '.')
        at = scan_fraction((point = at) + 1, scan->end, &digits);
    if (at[-1] == '.')
        return false;
    const char *end_of_digits = at;
    long decimals = point ? at - point - 1 : 0;
    if ((*at | ' ') == 'e') {
        const char *exponent = at + 1;
        at = exponent + (*exponent == '-' || *exponent == '+');
        if (!IS_DIGIT(at))
            return false;
        long power = strtol(exponent, (char **)&at, 10);
        decimals = -1000 < power && power < 1000 ? decimals - power : -1;
    }
    scan->at = at;
    if (!is_wanted)
        return true;

    while (first < end_of_digits && (*first == '0' || *first == '.'))
        first++;
    bool is_exact = end_of_digits - first - (point && point > first) <= 19;
    if (!point && at == end_of_digits) {
        value->number.bits = *start == '-' ? -digits : digits;
        if (is_exact && digits <= INT64_MAX && (digits || *start != '-'))
            value->type = SIGNED;
        return true;
    }
    value->type = REAL;
    if (is_exact && (!digits || (0 <= decimals && decimals <= MAX_FIVES))) {
        double size = digits ? divide_exactly(digits, (int)decimals) : 0;
        value->number.real = *start == '-' ? -size : size;
        return true;
    }
    value->number.real = PyOS_string_to_double(start, (char **)&at, NULL);
    return !PyErr_Occurred();
}

static inline bool skip_word(Scan *scan, const char *word)
{
    bool is_there = !strncmp(scan->at, word, strlen(word));
    scan->at += is_there ? strlen(word) : 0;
    return is_there;
}

static inline bool scan_value(Scan *scan, Value *value, bool is_wanted, int depth);

/* Only checks a list or a map, from after its opening bracket. */
static bool skip_container(Scan *scan, char closing, int depth)
{
    Value inner;
    size_t digits = scan->is_trusting && closing == ']' ? strspn(scan->at, "0123456789,.-e ") : 0;
    scan->at += scan->at[digits] == ']' ? digits : 0;
    if (skip(scan, closing))
        return true;
    do {
        if (closing == '}' &&
            !(skip(scan, '"') && scan_string(scan, &inner.text) && skip(scan, ':')))
            return false;
        if (depth > MAX_DEPTH || !scan_value(scan, &inner, false, depth + 1))
            return false;
    } while (skip(scan, ','));
    return skip(scan, closing);
}

static inline bool scan_value(Scan *scan, Value *value, bool is_wanted, int depth)
{
    while (*scan->at == ' ')
        scan->at++;
    const char *start = scan->at;
    bool is_sound;
    value->type = STRING;
    if (IS_DIGIT(start) || *start == '-')
        is_sound = scan_number(scan, value, is_wanted);
    else if (skip(scan, '"'))
        is_sound = scan_string(scan, &value->text);
    else if (skip(scan, '[') || skip(scan, '{'))
        is_sound = skip_container(scan, *start == '[' ? ']' : '}', depth);
    else if ((is_sound = skip_word(scan, "null")))
        value->type = NOTHING;
    else
        is_sound = skip_word(scan, "true") || skip_word(scan, "false");
    if (value->type == STRING)
        value->text = (Text){start, (size_t)(scan->at - start)};
    return is_sound;
}

/* Return the field with this path, which is made if there is none; or NO_FIELD. */
static uint32_t find_field(Scan *scan, uint32_t parent, Text name)
{
    PyObject *path = PyUnicode_FromStringAndSize(name.data, (Py_ssize_t)name.size);
    if (path && parent != NO_FIELD) {
        PyObject *inner = path;
        path = PyUnicode_FromFormat("%U/%U", FIELD(scan, parent)->path, inner);
        Py_DECREF(inner);
    }
    PyObject *known = path ? PyDict_GetItem(scan->lookup, path) : NULL;
    uint32_t index = known ? (uint32_t)PyLong_AsLong(known) : (uint32_t)COUNT(Field, scan->fields);
    if (path && !known) {
        Field field = {.name = name, .path = path, .parent = parent, .next = NO_FIELD};
        field.is_wanted = scan->wanted == Py_None || PySet_Contains(scan->wanted, path) > 0 ||
                          PyUnicode_FindChar(path, '\\', 0, PY_SSIZE_T_MAX, 1) >= 0;
        PyObject *number = PyLong_FromUnsignedLong(index);
        if (number && PyDict_SetItem(scan->lookup, path, number) == 0) /* That keeps the path. */
            buffer_add(&scan->fields, &field, sizeof field);
        Py_XDECREF(number);
    }
    Py_XDECREF(path);
    return PyErr_Occurred() || scan->fields.has_failed ? NO_FIELD : index;
}

/* From after a key's opening quote, to after its colon. */
static inline uint32_t scan_key(Scan *scan, uint32_t parent)
{
    uint32_t index = scan->last == NO_FIELD ? scan->first : FIELD(scan, scan->last)->next;
    const Field *guess = index == NO_FIELD ? NULL : FIELD(scan, index);
    if (guess && guess->parent == parent &&
        !strncmp(scan->at, guess->name.data, guess->name.size + 1)) {
        scan->at += guess->name.size + 1;
    } else {
        Text name;
        if (!scan_string(scan, &name) || (index = find_field(scan, parent, name)) == NO_FIELD)
            return NO_FIELD;
        *(scan->last == NO_FIELD ? &scan->first : &FIELD(scan, scan->last)->next) = index;
    }
    scan->last = index;
    return skip(scan, ':') ? index : NO_FIELD;
}

static inline bool keep(Scan *scan, Field *field, Value value)
{
    value.row = scan->rows - 1;
    field->is_leaf = true;
    field->null_in = value.type == NOTHING ? scan->rows : 0;
    if (field->is_wanted && value.type != NOTHING)
        buffer_add(&field->values, &value, sizeof value);
    return !field->values.has_failed;
}

/* A row's last entry says which of its nulls are not finite. One in a list is left to Python. */
static bool scan_nonfinite(Scan *scan)
{
    do {
        Text path;
        if (!skip(scan, '"') || !scan_string(scan, &path) || !skip_word(scan, ":\""))
            return false;
        uint32_t index = find_field(scan, NO_FIELD, path);
        Value value = {.type = REAL};
        value.number.real = skip_word(scan, "nan\"")    ? NAN
                            : skip_word(scan, "inf\"")  ? INFINITY
                            : skip_word(scan, "-inf\"") ? -INFINITY
                                                        : 0;
        if (index == NO_FIELD || value.number.real == 0 ||
            FIELD(scan, index)->null_in != scan->rows || !keep(scan, FIELD(scan, index), value))
            return false;
    } while (skip(scan, ','));
    return skip(scan, '}') && *scan->at == '}';
}

/* From after the opening brace of a map that is not empty. */
static bool scan_map(Scan *scan, uint32_t parent, int depth)
{
    do {
        if (depth > MAX_DEPTH || !skip(scan, '"'))
            return false;
        if (!depth && *scan->at == '_' && skip_word(scan, "_nonfinite\":{"))
            return scan_nonfinite(scan) && skip(scan, '}');
        uint32_t index = scan_key(scan, parent);
        if (index == NO_FIELD || FIELD(scan, index)->seen_in == scan->rows)
            return false;
        Field *field = FIELD(scan, index);
        field->seen_in = scan->rows;
        const char *start = scan->at;
        Value value;
        if (skip(scan, '{') && !skip(scan, '}')) {
            /* Asked for by name, a map is wanted whole. */
            if ((field->is_wanted && scan->wanted != Py_None) || !scan_map(scan, index, depth + 1))
                return false;
        } else if (scan->at = start, !scan_value(scan, &value, field->is_wanted, depth) ||
                                         !keep(scan, field, value)) {
            return false;
        }
    } while (skip(scan, ','));
    return skip(scan, '}');
}

static PyObject *value_object(const Value *value)
{
    static PyObject *loads;
    if (value->type != STRING)
        return number_object(value->type, value->number);
    PyObject *text = PyBytes_FromStringAndSize(value->text.data, (Py_ssize_t)value->text.size);
    return call_library(&loads, "orjson", "loads", text);
}

static PyObject *column_object(const Field *field)
{
    const Value *values = ITEMS(Value, field->values);
    size_t count = COUNT(Value, field->values);
    Type type = count ? values[0].type : STRING;
    for (size_t index = 0; index < count; index++)
        type = values[index].type == type ? type : STRING;
    PyObject *rows = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * sizeof(uint32_t)));
    PyObject *all = type == STRING
                        ? PyList_New((Py_ssize_t)count)
                        : PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * sizeof(Number)));
    char *row = rows && all ? PyBytes_AsString(rows) : NULL;
    char *number = row && type != STRING ? PyBytes_AsString(all) : NULL;
    for (size_t index = 0; row && index < count; index++) {
        memcpy(row + index * sizeof(uint32_t), &values[index].row, sizeof(uint32_t));
        if (number)
            memcpy(number + index * sizeof(Number), &values[index].number, sizeof(Number));
        else if (PyList_SetItem(all, (Py_ssize_t)index, value_object(&values[index])),
                 PyErr_Occurred())
            row = NULL;
    }
    const char *code = type == REAL ? "d" : type == SIGNED ? "q" : "";
    PyObject *column = row ? Py_BuildValue("OOsO", field->path, rows, code, all) : NULL;
    Py_XDECREF(rows);
    Py_XDECREF(all);
    return column;
}

static bool scan_lines(Scan *scan)
{
    for (; scan->at < scan->end; scan->at++) {
        scan->rows++;
        scan->last = NO_FIELD;
        if (!skip(scan, '{') || !scan_map(scan, NO_FIELD, 0))
            return false;
        if (*(scan->at += *scan->at == '\r') != '\n')
            return false;
    }
    return true;
}

PyObject *transpose(PyObject *module, PyObject *arguments)
{
    (void)module;
    PyObject *block;
    Scan scan = {.first = NO_FIELD};
    if (!PyArg_ParseTuple(arguments, "SO|p", &block, &scan.wanted, &scan.is_trusting))
        return NULL;
    Py_ssize_t size = PyBytes_Size(block);
    scan.at = PyBytes_AsString(block);
    scan.end = scan.at + size;
    bool is_sound = size && size < INT32_MAX && scan.at[size - 1] == '\n' &&
                    (scan.lookup = PyDict_New()) && scan_lines(&scan);
    PyObject *columns = is_sound ? PyList_New(0) : NULL;
    for (size_t index = 0; index < COUNT(Field, scan.fields); index++) {
        Field *field = FIELD(&scan, index);
        if (columns && field->is_wanted && field->is_leaf) {
            PyObject *column = column_object(field);
            if (!column || PyList_Append(columns, column) < 0)
                Py_CLEAR(columns);
            Py_XDECREF(column);
        }
        PyMem_Free(field->values.data);
    }
    PyMem_Free(scan.fields.data);
    Py_XDECREF(scan.lookup);
    if (columns)
        return Py_BuildValue("IN", scan.rows, columns);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_ValueError))
        return NULL;
    PyErr_Clear();
    return Py_NewRef(Py_None);
}
