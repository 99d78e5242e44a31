/* An array in a record, as JSON or as Python's lists. Both have a float32's shortest digits. */
#include "writer.h"

#include <math.h>

#define GROUP 512 /* Room for the worst case is made for this many at a time. */

static bool is_single(const Array *array)
{
    return array->type == REAL && array->item_size == sizeof(float);
}

/* It has no early exit, so that the compiler can take many values at once. */
static inline bool has_full_exponent(const Array *array, size_t size, uint32_t exponent)
{
    uint32_t found = 0;
    for (size_t index = 0; index < array->count; index++) {
        uint32_t top = 0;
        size_t width = Py_MIN(size, sizeof top);
        memcpy(&top, array->values + index * size + size - width, width);
        found |= (top & exponent) == exponent;
    }
    return found;
}

bool has_nonfinite(const Array *array)
{
    if (array->type != REAL)
        return false;
    return array->item_size == 2   ? has_full_exponent(array, 2, 0x7c00)
           : array->item_size == 4 ? has_full_exponent(array, 4, 0x7f800000)
                                   : has_full_exponent(array, 8, 0x7ff00000);
}

/* Each number is followed by a comma. The compiler makes a loop for each constant layout. */
__attribute__((always_inline)) static inline char *write_each(char *at, Layout layout,
                                                              const char *from, size_t count)
{
    for (const char *end = from + count * layout.size; from < end; from += layout.size) {
        Number number = read_raw(layout, from);
        if (layout.type == BOOLEAN) {
            static const char words[2][8] = {"false", "true"};
            memcpy(at, words[number.bits != 0], 8);
            at += 4 + !number.bits;
        } else if (layout.type != REAL) {
            at = write_integer(at, layout.type, number);
        } else {
            at = isfinite(number.real) ? write_double(at, number.real) : copy_bytes(at, "null", 4);
        }
        *at++ = ',';
    }
    return at;
}

static char *write_numbers(char *at, const Array *array, size_t first, size_t count)
{
    Type type = array->type;
    size_t size = array->item_size;
    const char *from = array->values + first * size;
    if (is_single(array))
        return write_singles(at, from, count);
    if (type == BOOLEAN)
        return write_each(at, (Layout){BOOLEAN, 1}, from, count);
    if (type == SIGNED && size == 8)
        return write_each(at, (Layout){SIGNED, 8}, from, count);
    if (type == SIGNED && size == 4)
        return write_each(at, (Layout){SIGNED, 4}, from, count);
    if (type == UNSIGNED && size == 1)
        return write_each(at, (Layout){UNSIGNED, 1}, from, count);
    return write_each(at, (Layout){type, size}, from, count);
}

/* Add one list, with a comma after it, and return the index of the value after its last. */
static size_t add_list(Buffer *out, const Array *array, int axis, size_t first)
{
    size_t length = axis_length(array, axis);
    bool is_last = axis + 1 == array->axes;
    buffer_add_byte(out, '[');
    for (size_t index = 0; !is_last && index < length; index++)
        first = add_list(out, array, axis + 1, first);
    for (size_t left = is_last ? length : 0, count; left; left -= count, first += count) {
        count = Py_MIN(left, GROUP);
        char *at = buffer_room(out, count * (MAX_DIGITS + 2));
        if (at)
            buffer_used(out, write_numbers(at, array, first, count));
    }
    out->size -= length && !out->has_failed;
    BUFFER_ADD_LITERAL(out, "],");
    return first;
}

void add_json_array(Buffer *out, const Array *array)
{
    add_list(out, array, 0, 0);
    out->size -= !out->has_failed;
}

static PyObject *item_object(const Array *array, size_t index, bool is_outline)
{
    Number number = array_item(array, index);
    if (is_outline && isfinite(number.real))
        return Py_NewRef(Py_None);
    if (is_single(array) && !widen_single(array->values + index * sizeof(float), &number.real))
        return NULL;
    return number_object(array->type, number);
}

static PyObject *list_object(const Array *array, int axis, size_t *next, bool is_outline)
{
    Py_ssize_t length = (Py_ssize_t)axis_length(array, axis);
    PyObject *list = PyList_New(length);
    for (Py_ssize_t index = 0; list && index < length; index++) {
        PyObject *item = axis + 1 < array->axes ? list_object(array, axis + 1, next, is_outline)
                                                : item_object(array, (*next)++, is_outline);
        if (!item || PyList_SetItem(list, index, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

PyObject *array_object(const Array *array, bool is_outline)
{
    if (is_outline && !array->has_nonfinite)
        return Py_NewRef(Py_None);
    return list_object(array, 0, &(size_t){0}, is_outline);
}

PyObject *widen_singles(PyObject *module, PyObject *singles)
{
    (void)module;
    char *from;
    Py_ssize_t size;
    if (!prepare_digits() || PyBytes_AsStringAndSize(singles, &from, &size) < 0)
        return NULL;
    PyObject *doubles = PyBytes_FromStringAndSize(NULL, size / 4 * 8);
    for (Py_ssize_t index = 0; doubles && index < size / 4; index++) {
        double real;
        if (widen_single(from + 4 * index, &real))
            memcpy(PyBytes_AsString(doubles) + 8 * index, &real, sizeof real);
        else
            Py_CLEAR(doubles);
    }
    return doubles;
}
