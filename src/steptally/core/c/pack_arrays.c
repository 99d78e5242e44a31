/* Arrays, and long lists of one type of number, to raw values with a reference in the map. */
#include "caller.h"

#define GROUP 32 /* `narrow` fetches ahead, and may give up, after this many values. */

/* Return where the values go, or NULL. They count once `add_reference` has been called. */
static char *make_room(Body *body, size_t size, size_t limit)
{
    bool fits = !body->is_map_alone && size <= limit && body->arrays.size + size <= limit;
    return fits ? buffer_room(&body->arrays, size) : NULL;
}

static bool add_reference(Body *body, Layout layout, const Py_ssize_t *shape, int axes, size_t size)
{
    static const char kinds[] = {[BOOLEAN] = 'b', [SIGNED] = 'i', [UNSIGNED] = 'u', [REAL] = 'f'};
    Reference reference = {ARRAY_EXTENSION, body->arrays.size, '<', kinds[layout.type],
                           (char)('0' + layout.size)};
    Buffer *out = &body->bytes;
    buffer_add_byte(out, EXTENSION8);
    buffer_add_byte(out, (int)sizeof reference - 1 + 8 * axes);
    buffer_add(out, &reference, sizeof reference);
    for (int axis = 0; axis < axes; axis++)
        buffer_add(out, &(int64_t){shape[axis]}, 8);
    body->arrays.size += size;
    return !out->has_failed;
}

/* Copy the values in C order. */
static char *gather(char *at, const Py_buffer *view, int axis, const char *from)
{
    size_t item = (size_t)view->itemsize, length = (size_t)view->shape[axis];
    Py_ssize_t stride = view->strides[axis];
    bool is_last = axis + 1 == view->ndim;
    if (is_last && stride == view->itemsize)
        return copy_bytes(at, from, length * item);
    for (Py_ssize_t index = 0; index < (Py_ssize_t)length; index++)
        at = is_last ? copy_bytes(at, from + index * stride, item)
                     : gather(at, view, axis + 1, from + index * stride);
    return at;
}

/* Copy int64 values as int32, and say whether they all fit. Token ids do, and a call's time goes
 * with the bytes that it moves. */
static bool narrow(char *restrict at, const char *restrict from, size_t count)
{
    uint64_t seen = 0;
    for (size_t first = 0; first < count && seen <= UINT32_MAX; first += GROUP) {
        uintptr_t ahead = (uintptr_t)from + first * sizeof(int64_t) + PAGE_BYTES / 2;
        for (size_t line = 0; line < GROUP * sizeof(int64_t); line += LINE_BYTES)
            __builtin_prefetch((const void *)(ahead + line));
        for (size_t index = first, end = Py_MIN(first + GROUP, count); index < end; index++) {
            uint64_t bits;
            memcpy(&bits, from + index * sizeof bits, sizeof bits);
            seen |= bits - (uint64_t)INT32_MIN;
            uint32_t low = (uint32_t)bits;
            memcpy(at + index * sizeof low, &low, sizeof low);
        }
    }
    return seen <= UINT32_MAX;
}

static bool pack_view(Body *body, const Py_buffer *view, Layout layout, size_t limit)
{
    size_t size = (size_t)view->len;
    if (!view->ndim)
        return pack_number(&body->bytes, layout.type, read_raw(layout, view->buf));
    char *at = size || view->ndim == 1 ? make_room(body, size, limit) : NULL;
    if (!at)
        return false;
    if (!PyBuffer_IsContiguous(view, 'C')) {
        gather(at, view, 0, view->buf);
        return add_reference(body, layout, view->shape, view->ndim, size);
    }
    fetch_pages((uintptr_t)view->buf, size);
    bool is_int64 = layout.type == SIGNED && layout.size == sizeof(int64_t);
    if (is_int64 && narrow(at, view->buf, size / sizeof(int64_t))) {
        body->spared += size / 2;
        Layout int32 = {SIGNED, sizeof(int32_t)};
        return add_reference(body, int32, view->shape, view->ndim, size / 2);
    }
    copy_bytes(at, view->buf, size);
    return add_reference(body, layout, view->shape, view->ndim, size);
}

bool pack_array(Body *body, PyObject *array, size_t limit, int most_axes)
{
    Py_buffer view;
    Layout layout;
    char code;
    bool collects = PyGC_Disable(); /* Making the error for an odd dtype must run no finalizer. */
    bool is_viewed = view_numbers(array, PyBUF_RECORDS_RO, &view, &code, &layout);
    if (collects)
        PyGC_Enable();
    if (!is_viewed)
        return false;
    bool is_packed = view.ndim <= most_axes && pack_view(body, &view, layout, limit);
    PyBuffer_Release(&view);
    return is_packed;
}

/* It adds nothing unless the items are all floats, or all ints, or all bools. */
bool pack_list_as_array(Body *body, PyObject *list, size_t limit)
{
    Py_ssize_t length = PyList_Size(list);
    PyTypeObject *kind = Py_TYPE(PyList_GetItem(list, 0));
    Layout layout;
    int code = kind == &PyFloat_Type ? 'd' : kind == &PyLong_Type ? 'q' : '?';
    if ((code == '?' && kind != &PyBool_Type) || !layout_of(code, &layout))
        return false;
    size_t size = (size_t)length * layout.size;
    char *at =
        make_room(body, size + sizeof(Number), limit); /* A bool is stored as a whole word. */
    for (Py_ssize_t index = 0; at && index < length; index++, at += layout.size) {
        PyObject *item = PyList_GetItem(list, index);
        Type type;
        Number number;
        if (Py_TYPE(item) != kind || !read_number(item, &type, &number))
            return false;
        memcpy(at, &number, sizeof number);
    }
    return at && add_reference(body, layout, &length, 1, size);
}
