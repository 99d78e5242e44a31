/* An array of numbers to JSON. Most of that needs no GIL, so the writer's threads share the work,
 * and the text, which is several times the array, need not come back from a worker. */
#include "writer.h"

#define GROUP 64

typedef struct {
    Layout layout;
    const char *from; /* The next number. */
    const char *rare; /* The separator before the next float in the text from `spell_rare`. */
    char *at;
} Progress;

static PyObject *spell_rare(const Py_buffer *array, Layout layout)
{
    static PyObject *dumps;
    PyObject *list = PyList_New(0);
    const char *from = array->buf, *end = from + (layout.type == REAL ? array->len : 0);
    for (; list && from < end; from += layout.size) {
        double real = read_raw(layout, from).real;
        if (!is_rare(real))
            continue;
        PyObject *number = PyFloat_FromDouble(real);
        if (!number || PyList_Append(list, number) < 0)
            Py_CLEAR(list);
        Py_XDECREF(number);
    }
    return call_library(&dumps, "orjson", "dumps", list);
}

/* Each number, like each list, is followed by a comma. */
static void write_numbers(Progress *progress, size_t count)
{
    Cell cells[GROUP];
    Layout layout = progress->layout;
    for (size_t index = 0; index < count; index++) {
        cells[index].type = (uint8_t)layout.type;
        cells[index].number = read_raw(layout, progress->from + index * layout.size);
    }
    progress->from += count * layout.size;
    spell_usual(cells, cells + count);
    char *at = progress->at;
    for (const Cell *cell = cells; cell < cells + count; cell++) {
        if (cell->type != REAL || cell->size) {
            at = write_digits(at, cell);
        } else if (*progress->rare != ']') {
            size_t size = strcspn(++progress->rare, ",]");
            at = copy_bytes(at, progress->rare, Py_MIN(size, MAX_DIGITS));
            progress->rare += size;
        }
        *at++ = ',';
    }
    progress->at = at;
}

static void write_list(Progress *progress, const Py_ssize_t *shape, int axes)
{
    size_t length = (size_t)shape[0];
    *progress->at++ = '[';
    for (size_t index = 0; index < length; index += axes > 1 ? 1 : GROUP) {
        if (axes > 1)
            write_list(progress, shape + 1, axes - 1);
        else
            write_numbers(progress, Py_MIN(length - index, GROUP));
    }
    progress->at = copy_bytes(progress->at - 1, "],", 2);
}

static PyObject *spell_array(const Py_buffer *array, Layout layout)
{
    size_t count = 1, lists = 0;
    for (int axis = 0; axis < array->ndim; axis++) {
        lists += count;
        count *= (size_t)array->shape[axis];
    }
    size_t most_digits = layout.type == REAL ? MAX_DIGITS : 1 + 3 * layout.size;
    PyObject *rare = spell_rare(array, layout), *text = NULL;
    char *start = PyMem_Malloc((most_digits + 1) * count + 2 * lists);
    Progress progress = {layout, array->buf, rare ? PyBytes_AsString(rare) : NULL, start};
    if (start && progress.rare) {
        PyThreadState *thread = PyEval_SaveThread();
        write_list(&progress, array->shape, array->ndim);
        PyEval_RestoreThread(thread);
        text = PyBytes_FromStringAndSize(start, progress.at - start - 1);
    } else if (progress.rare) {
        PyErr_NoMemory();
    }
    PyMem_Free(start);
    Py_XDECREF(rare);
    return text;
}

PyObject *array_as_json(PyObject *module, PyObject *array)
{
    (void)module;
    Py_buffer view;
    Layout layout;
    char code;
    if (!view_numbers(array, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT, &view, &code, &layout))
        return Py_NewRef(Py_None);
    bool is_taken = view.ndim && view.len && layout.type != BOOLEAN;
    PyObject *text = is_taken ? spell_array(&view, layout) : Py_NewRef(Py_None);
    PyBuffer_Release(&view);
    return text;
}
