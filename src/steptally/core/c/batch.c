/* Walking the heads of the records that the writer takes from the queue. */
#include "writer.h"

static bool read_head(const char *data, size_t size, Head *head)
{
    if (size < sizeof *head)
        return damaged();
    memcpy(head, data, sizeof *head);
    /* The size of a reserved record's map may be half written. */
    size_t map_size = head->kind == KIND_RESERVED ? 0 : head->map_size;
    return (head->size >= sizeof *head + map_size && head->kind < KIND_COUNT) || damaged();
}

static bool is_plain(const Head *head)
{
    return head->kind == KIND_COLUMNS ||
           (head->kind == KIND_ROW && head->map_size <= MAX_PLAIN_BYTES);
}

PyObject *measure(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *data;
    Py_ssize_t length;
    unsigned long long max_bytes, size = 0, rows = 0, unusual = 0, weight = 0;
    if (!PyArg_ParseTuple(arguments, "y#K", &data, &length, &max_bytes))
        return NULL;
    Head head = {0};
    bool is_at_mark = false;
    while (size + sizeof head <= (size_t)length && weight < max_bytes && rows < MAX_BATCH_ROWS &&
           !is_at_mark) {
        if (!read_head(data + size, sizeof head, &head))
            return NULL;
        if (head.kind == KIND_RESERVED || (size && size + head.size > (size_t)length))
            break;
        size += head.size;
        if ((is_at_mark = head.kind == KIND_MARK))
            break;
        rows += head.rows;
        weight +=
            Py_MAX(head.size, head.rows * Py_MAX(sizeof head + head.map_size, MIN_ROW_WEIGHT));
        unusual += is_plain(&head) ? 0 : head.size;
    }
    return Py_BuildValue("KKKN", size, rows, unusual, PyBool_FromLong(is_at_mark));
}

/* Return, borrowed, the stream's run of plain records, which is begun if it has none open. */
static Rows *open_run(PyObject *runs, PyObject *open, PyObject *stream, PyObject *data)
{
    PyObject *rows = PyDict_GetItem(open, stream);
    if (rows)
        return (Rows *)rows;
    rows = (PyObject *)rows_new(data, (int)PyLong_AsLong(stream));
    if (rows && !PyList_Size(runs)) /* Most batches are one run, which then need not be moved. */
        buffer_room(&((Rows *)rows)->cells,
                    3 * Py_MIN((size_t)((Rows *)rows)->data.len, MAX_PLAIN_BYTES));
    bool is_kept = rows && !PyList_Append(runs, rows) && !PyDict_SetItem(open, stream, rows);
    Py_XDECREF(rows);
    return is_kept ? (Rows *)rows : NULL;
}

static bool add_unusual(PyObject *runs, PyObject *open, PyObject *stream, Text record)
{
    PyObject *bytes = PyBytes_FromStringAndSize(record.data, (Py_ssize_t)record.size);
    bool is_added = bytes && !PyList_Append(runs, bytes);
    Py_XDECREF(bytes);
    return is_added && (!PyDict_GetItem(open, stream) || !PyDict_DelItem(open, stream));
}

static bool split_into(PyObject *runs, PyObject *open, const Py_buffer *data)
{
    Head head;
    for (const char *at = data->buf, *end = at + data->len; at < end; at += head.size) {
        if (!read_head(at, (size_t)(end - at), &head) || head.size > (size_t)(end - at))
            return damaged();
        if (head.kind == KIND_MARK || head.kind == KIND_RESERVED)
            continue;
        PyObject *stream = PyLong_FromLong(head.stream);
        bool is_added = false;
        if (stream && is_plain(&head)) {
            Rows *rows = open_run(runs, open, stream, data->obj);
            is_added = rows && parse_record(rows, &head, at + sizeof head);
        } else if (stream) {
            is_added = add_unusual(runs, open, stream, (Text){at, head.size});
        }
        Py_XDECREF(stream);
        if (!is_added)
            return false;
    }
    return true;
}

PyObject *split(PyObject *module, PyObject *data)
{
    (void)module;
    Py_buffer view;
    if (!prepare_digits() || PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    PyObject *runs = PyList_New(0), *open = runs ? PyDict_New() : NULL;
    if (!open || !split_into(runs, open, &view))
        Py_CLEAR(runs);
    PyBuffer_Release(&view);
    Py_XDECREF(open);
    return runs;
}
