/* ParsedRows: a run of one stream's plain rows. ../records.py describes its methods. */
#include "writer.h"

Rows *rows_new(PyObject *data, int stream)
{
    Rows *rows = (Rows *)PyType_GenericAlloc(RowsType, 0);
    if (!rows)
        return NULL;
    rows->stream = stream;
    rows->last_key = NO_KEY;
    rows->highest_step = INT64_MIN;
    if (PyObject_GetBuffer(data, &rows->data, PyBUF_SIMPLE) < 0 ||
        !(rows->key_lookup = PyDict_New()))
        Py_CLEAR(rows);
    return rows;
}

static PyObject *key_name(const Rows *rows, uint32_t index)
{
    Text name = ITEMS(Key, rows->keys)[index].name;
    return PyUnicode_DecodeUTF8(name.data, (Py_ssize_t)name.size, NULL);
}

static PyObject *key_path(const Rows *rows, uint32_t index)
{
    uint32_t parent = ITEMS(Key, rows->keys)[index].parent;
    PyObject *name = key_name(rows, index);
    if (!name || parent == NO_KEY)
        return name;
    PyObject *outer = key_path(rows, parent);
    PyObject *path = outer ? PyUnicode_FromFormat("%U/%U", outer, name) : NULL;
    Py_XDECREF(outer);
    Py_DECREF(name);
    return path;
}

/* Put `item`, which is given up, in a list, or in a dict under the cell's key. */
static bool add_item(const Rows *rows, PyObject *container, uint32_t key, PyObject *item)
{
    PyObject *name = item && key != NO_KEY ? key_name(rows, key) : NULL;
    bool is_added = name ? PyDict_SetItem(container, name, item) == 0
                         : item && key == NO_KEY && PyList_Append(container, item) == 0;
    Py_XDECREF(name);
    Py_XDECREF(item);
    return is_added;
}

PyObject *cell_object(const Rows *rows, const Cell *cell, bool is_outline)
{
    if (cell->type == ARRAY)
        return array_object(&cell->array, is_outline);
    if (cell->type == STRING)
        return PyUnicode_DecodeUTF8(cell->text, cell->size, NULL);
    if (cell->type != LIST && cell->type != MAP)
        return number_object(cell->type, cell->number);
    PyObject *container = cell->type == MAP ? PyDict_New() : PyList_New(0);
    FOR_EACH_INSIDE(inner, cell) {
        if (container &&
            !add_item(rows, container, inner->key, cell_object(rows, inner, is_outline)))
            Py_CLEAR(container);
    }
    return container;
}

static PyObject *list_rows(const Rows *rows, bool are_outlines)
{
    PyObject *list = PyList_New(0);
    FOR_EACH_ROW(row, rows) {
        if (list && !add_item(rows, list, NO_KEY, cell_object(rows, row, are_outlines)))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *rows_rows(Rows *rows, PyObject *unused)
{
    (void)unused;
    return list_rows(rows, false);
}

static PyObject *rows_outlines(Rows *rows, PyObject *unused)
{
    (void)unused;
    return list_rows(rows, true);
}

static PyObject *rows_nonfinite(Rows *rows, PyObject *unused)
{
    (void)unused;
    if (rows->first_nonfinite) {
        FOR_EACH_ROW(row, rows) {
            if (row + row->span > ITEMS(Cell, rows->cells) + rows->first_nonfinite)
                return Py_BuildValue("[N]", cell_object(rows, row, true));
        }
    }
    return PyList_New(0);
}

static PyObject *list_flat_keys(const Rows *rows)
{
    PyObject *list = PyList_New(0);
    for (size_t leaf = 0; list && leaf < COUNT(uint32_t, rows->leaves); leaf++)
        if (!add_item(rows, list, NO_KEY, key_path(rows, ITEMS(uint32_t, rows->leaves)[leaf])))
            Py_CLEAR(list);
    return list;
}

static PyObject *rows_keys(Rows *rows, PyObject *unused)
{
    (void)unused;
    if (!rows->flat_keys && !(rows->flat_keys = list_flat_keys(rows)))
        return NULL;
    return PySequence_List(rows->flat_keys);
}

static PyObject *rows_numbers(Rows *rows, PyObject *unused)
{
    (void)unused;
    if (!rows->flat_keys && !(rows->flat_keys = list_flat_keys(rows)))
        return NULL;
    return describe_numbers(rows);
}

static void rows_dealloc(Rows *rows)
{
    PyBuffer_Release(&rows->data);
    Py_XDECREF(rows->key_lookup);
    Py_XDECREF(rows->flat_keys);
    PyMem_Free(rows->cells.data);
    PyMem_Free(rows->keys.data);
    PyMem_Free(rows->leaves.data);
    PyMem_Free(rows->json_names.data);
    free_instance((PyObject *)rows);
}

static PyMethodDef methods[] = {
    {"rows", METHOD(rows_rows), METH_NOARGS, NULL},
    {"outlines", METHOD(rows_outlines), METH_NOARGS, NULL},
    {"first_nonfinite", METHOD(rows_nonfinite), METH_NOARGS, NULL},
    {"flat_keys", METHOD(rows_keys), METH_NOARGS, NULL},
    {"numbers", METHOD(rows_numbers), METH_NOARGS, NULL},
    {"jsonl", METHOD(rows_jsonl), METH_O, NULL},
    {"csv", METHOD(rows_csv), METH_VARARGS, NULL},
    {"events", METHOD(rows_events), METH_O, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"stream", T_INT, offsetof(Rows, stream), READONLY, NULL},
    {"first_step", T_LONGLONG, offsetof(Rows, first_step), READONLY, NULL},
    {"highest_step", T_LONGLONG, offsetof(Rows, highest_step), READONLY, NULL},
    {"latest_time", T_DOUBLE, offsetof(Rows, latest_time), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, rows_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec rows_spec = {
    .name = "steptally.core._compiled.ParsedRows",
    .basicsize = sizeof(Rows),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};
