/* An array of floats to JSON. Most of that needs no GIL, so the writer's threads share the work,
 * and the text, which is five times the array, need not come back from a worker. */
#include "core.h"

#define GROUP 64

typedef struct {
    char *at;
    const char *rare; /* At the separator before the next float in the text from `spell_rare`. */
} Progress;

static PyObject *spell_rare(const double *floats, size_t count)
{
    static PyObject *dumps;
    PyObject *list = PyList_New(0);
    for (size_t index = 0; list && index < count; index++) {
        if (!is_rare(floats[index]))
            continue;
        PyObject *number = PyFloat_FromDouble(floats[index]);
        if (!number || PyList_Append(list, number) < 0)
            Py_CLEAR(list);
        Py_XDECREF(number);
    }
    return call_library(&dumps, "orjson", "dumps", list);
}

/* Each float, like each list, is followed by a comma. */
static void write_floats(Progress *progress, const double *floats, size_t count)
{
    Cell cells[GROUP];
    for (size_t index = 0; index < count; index++) {
        cells[index].type = REAL;
        cells[index].number.real = floats[index];
    }
    spell_usual(cells, cells + count);
    char *at = progress->at;
    for (const Cell *cell = cells; cell < cells + count; cell++) {
        if (cell->size) {
            memcpy(at, cell->digits, MAX_DIGITS);
            at += cell->size;
        } else if (*progress->rare == '[' || *progress->rare == ',') {
            size_t size = strcspn(++progress->rare, ",]");
            at = copy_bytes(at, progress->rare, Py_MIN(size, MAX_DIGITS));
            progress->rare += size;
        }
        *at++ = ',';
    }
    progress->at = at;
}

static void write_list(Progress *progress, const Py_ssize_t *shape, int axes, const double *floats)
{
    size_t length = (size_t)shape[0], stride = 1;
    for (int axis = 1; axis < axes; axis++)
        stride *= (size_t)shape[axis];
    *progress->at++ = '[';
    for (size_t index = 0; index < length; index += axes > 1 ? 1 : GROUP) {
        if (axes > 1)
            write_list(progress, shape + 1, axes - 1, floats + index * stride);
        else
            write_floats(progress, floats + index, Py_MIN(length - index, GROUP));
    }
    progress->at = copy_bytes(progress->at - 1, "],", 2);
}

static PyObject *spell_array(const Py_buffer *array)
{
    size_t count = 1, lists = 0;
    for (int axis = 0; axis < array->ndim; axis++) {
        lists += count;
        count *= (size_t)array->shape[axis];
    }
    PyObject *rare = spell_rare(array->buf, count), *text = NULL;
    char *start = PyMem_Malloc((MAX_DIGITS + 1) * count + 2 * lists);
    Progress progress = {start, rare ? PyBytes_AsString(rare) : NULL};
    if (start && progress.rare) {
        PyThreadState *thread = PyEval_SaveThread();
        write_list(&progress, array->shape, array->ndim, array->buf);
        PyEval_RestoreThread(thread);
        text = PyBytes_FromStringAndSize(start, progress.at - start - 1);
    } else if (progress.rare) {
        PyErr_NoMemory();
    }
    PyMem_Free(start);
    Py_XDECREF(rare);
    return text;
}

PyObject *floats_as_json(PyObject *module, PyObject *floats)
{
    (void)module;
    Py_buffer array;
    if (PyObject_GetBuffer(floats, &array, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
        return NULL;
    PyObject *text = NULL;
    if (strcmp(array.format, "d") || !array.ndim || !array.len || (uintptr_t)array.buf % 8)
        PyErr_SetString(PyExc_TypeError, "floats_as_json() needs aligned float64 values");
    else
        text = spell_array(&array);
    PyBuffer_Release(&array);
    return text;
}
