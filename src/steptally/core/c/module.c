/* The module, and the few helpers that every file uses. */
#include "caller.h"
#include "reader.h"
#include "statistics.h"
#include "writer.h"

PyTypeObject *QueueType, *AppenderType, *RowsType;

static char *reallocate(Buffer *buffer, size_t capacity)
{
    if (!buffer->owner)
        return PyMem_Realloc(buffer->data, capacity);
    if (PyByteArray_Resize(buffer->owner, (Py_ssize_t)capacity) == 0)
        return PyByteArray_AsString(buffer->owner);
    PyErr_Clear();
    return NULL;
}

bool buffer_grow(Buffer *buffer, size_t more)
{
    size_t capacity = 2 * buffer->size + more + 256;
    bool lacks_gil = buffer->thread && *buffer->thread;
    if (lacks_gil)
        PyEval_RestoreThread(*buffer->thread);
    char *data = buffer->has_failed ? NULL : reallocate(buffer, capacity);
    if (lacks_gil)
        PyEval_SaveThread();
    if (!data) {
        buffer->capacity = buffer->size;
        buffer->has_failed = true;
        return false;
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

Buffer buffer_for_python(size_t likely_size, PyThreadState **thread)
{
    Buffer buffer = {.owner = PyByteArray_FromStringAndSize(NULL, 0), .thread = thread};
    buffer.has_failed = !buffer.owner;
    buffer_grow(&buffer, likely_size);
    return buffer;
}

PyObject *buffer_finish(Buffer *buffer, bool is_whole)
{
    if (is_whole && buffer->has_failed)
        PyErr_NoMemory();
    else if (is_whole && PyByteArray_Resize(buffer->owner, (Py_ssize_t)buffer->size) == 0)
        return buffer->owner;
    Py_XDECREF(buffer->owner);
    return NULL;
}

/* Call `module.name(argument)`, and give up the argument, which is NULL if making it failed. */
PyObject *call_library(PyObject **cached, const char *module, const char *name, PyObject *argument)
{
    if (argument && !*cached) {
        PyObject *library = PyImport_ImportModule(module);
        *cached = library ? PyObject_GetAttrString(library, name) : NULL;
        Py_XDECREF(library);
    }
    PyObject *result = NULL;
    if (argument && *cached)
        result = PyObject_CallFunctionObjArgs(*cached, argument, NULL);
    Py_XDECREF(argument);
    return result;
}

void free_instance(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && PyModule_AddType(module, *type) == 0;
}

static PyMethodDef functions[] = {
    {"array_moments", array_moments, METH_O, NULL},
    {"csv_held_keys", csv_held_keys, METH_VARARGS, NULL},
    {"csv_widened", csv_widened, METH_VARARGS, NULL},
    {"deviations", deviations, METH_VARARGS, NULL},
    {"fill_buckets", fill_buckets, METH_VARARGS, NULL},
    {"last_counts", last_counts, METH_O, NULL},
    {"learn_scalar", learn_scalar, METH_VARARGS, NULL},
    {"masked_floats", masked_floats, METH_VARARGS, NULL},
    {"measure", measure, METH_VARARGS, NULL},
    {"scan_csv", scan_csv, METH_VARARGS, NULL},
    {"scan_events", scan_events, METH_VARARGS, NULL},
    {"scan_jsonl", scan_jsonl, METH_VARARGS, NULL},
    {"split", split, METH_O, NULL},
    {"transpose", transpose, METH_VARARGS, NULL},
    {"try_send", try_send, METH_VARARGS, NULL},
    {"widen_singles", widen_singles, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "steptally.core._compiled",
    .m_doc = "The hot path of steptally. steptally.core.twin has the same names, with their docs.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__compiled(void)
{
    prepare_crc();
    PyObject *module =
        prepare_packing() && prepare_observing() ? PyModule_Create(&definition) : NULL;
    if (module && add_type(module, &queue_spec, &QueueType) &&
        add_type(module, &appender_spec, &AppenderType) && add_type(module, &rows_spec, &RowsType))
        return module;
    Py_XDECREF(module);
    return NULL;
}
