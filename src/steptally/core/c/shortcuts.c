/* `log`, `put` and `step` for plain values. Each either does all that storage/stream.py would, or
 * changes nothing and passes the call on to it: so does every error, and a full queue. */
#include "core.h"

#define MAX_PUT_BYTES 16384 /* Fits a row under the smallest cap. */

typedef enum { PASSED_ON, DONE, RAISED } Result;

static Buffer scratch; /* Used only between two points at which Python can run. */

static Buffer *empty_scratch(void)
{
    scratch.size = 0;
    scratch.has_failed = false;
    return &scratch;
}

static PyObject *finish(Appender *self, Result result, const char *method, PyObject *const *args,
                        Py_ssize_t count, PyObject *names)
{
    if (result != PASSED_ON)
        return result == DONE ? Py_NewRef(Py_None) : NULL;
    PyObject *function = PyObject_GetAttrString(self->general, method);
    PyObject *positional = function ? PyTuple_New(count) : NULL;
    PyObject *named = positional ? PyDict_New() : NULL;
    bool is_ready = named != NULL;
    for (Py_ssize_t index = 0; is_ready && index < count; index++)
        PyTuple_SetItem(positional, index, Py_NewRef(args[index]));
    for (Py_ssize_t index = 0; is_ready && names && index < PyTuple_Size(names); index++)
        is_ready = PyDict_SetItem(named, PyTuple_GetItem(names, index), args[count + index]) == 0;
    PyObject *returned = is_ready ? PyObject_Call(function, positional, named) : NULL;
    Py_XDECREF(function);
    Py_XDECREF(positional);
    Py_XDECREF(named);
    return returned;
}

/* This task's scope. `string` is NULL if there is none, and else must be given up. */
typedef struct {
    PyObject *string;
    Text text;
} Prefix;

static inline bool read_prefix(Appender *self, Prefix *prefix)
{
    *prefix = (Prefix){0};
    if (!self->get_prefix)
        return true;
    Py_ssize_t size = 0;
    if ((prefix->string = PyObject_CallNoArgs(self->get_prefix)))
        prefix->text.data = PyUnicode_AsUTF8AndSize(prefix->string, &size);
    prefix->text.size = (size_t)size;
    if (!prefix->text.data)
        Py_CLEAR(prefix->string);
    return prefix->string != NULL;
}

/* Pack and publish `row`. If `ends_turn`, it holds all the pending values. */
static Result write_row(Appender *self, PyObject *row, Text prefix, const int64_t *step,
                        bool ends_turn)
{
    Queue *queue = self->queue;
    Buffer *body = empty_scratch();
    size_t limit = Py_MIN((size_t)queue->max_row_bytes, MAX_PLAIN_BYTES);
    if (queue->refusal || !pack_map(body, row, prefix, limit, 0))
        return PASSED_ON;
    uint32_t size = (uint32_t)body->size;
    Head head = {.size = sizeof head + size, .map_size = size, .rows = 1, .time = unix_time()};
    int64_t counter = self->iter;
    if (!stamp(self, &head, step, !step, &counter) ||
        queue_room(queue, head.size, false) != ACCEPTED)
        return PASSED_ON;
    queue_write(queue, &head, sizeof head);
    queue_write(queue, body->data, size);
    queue_publish(queue, 1);

    self->iter = counter;
    self->last_head = head;
    Buffer spare = self->last_body; /* The body stays for `get_last`, without a copy. */
    self->last_body = scratch;
    scratch = spare;
    Py_CLEAR(self->last_kept);
    if (ends_turn) {
        self->turn++;
        PyDict_Clear(self->pending);
    }
    return queue_wake_if_due(queue) ? DONE : RAISED;
}

/* Return a copy of a plain value that later changes cannot reach; NULL if it is not plain. */
static inline PyObject *freeze(PyObject *value)
{
    static PyObject *unpack;
    Type type;
    Number number;
    if (PyFloat_CheckExact(value))
        return Py_NewRef(value);
    if (read_number(value, &type, &number))
        return number_object(type, number);
    Buffer *packed = empty_scratch();
    if (!pack_value(packed, value, MAX_PUT_BYTES, 0))
        return NULL;
    if (PyUnicode_CheckExact(value))
        return Py_NewRef(value);
    PyObject *bytes = PyBytes_FromStringAndSize(packed->data, (Py_ssize_t)packed->size);
    return call_library(&unpack, "ormsgpack", "unpackb", bytes);
}

/* `row` may be the pending row, so the check that it is still open comes last. */
static inline Result set_frozen(Appender *self, PyObject *row, const Prefix *prefix, PyObject *key,
                                PyObject *value)
{
    Text name;
    if (!read_key(key, prefix->text, true, &name))
        return PASSED_ON;
    PyObject *full = prefix->text.size ? PyUnicode_Concat(prefix->string, key) : Py_NewRef(key);
    PyObject *frozen = full ? freeze(value) : NULL;
    Result result = PASSED_ON;
    if (!frozen)
        result = PyErr_Occurred() ? RAISED : PASSED_ON;
    else if (appender_can_hold(self) == ACCEPTED)
        result = PyDict_SetItem(row, full, frozen) == 0 ? DONE : RAISED;
    Py_XDECREF(full);
    Py_XDECREF(frozen);
    return result;
}

/* Freezing makes containers, so a finalizer could change `values`: a copy is read instead. */
static Result freeze_all(Appender *self, PyObject *values, const Prefix *prefix, PyObject **row)
{
    PyObject *copy = PyDict_Copy(values), *key, *value;
    Result result = copy && (*row = PyDict_New()) ? DONE : RAISED;
    for (Py_ssize_t position = 0; result == DONE && PyDict_Next(copy, &position, &key, &value);)
        result = set_frozen(self, *row, prefix, key, value);
    Py_XDECREF(copy);
    return result;
}

static Result log_with_pending(Appender *self, PyObject *values, const Prefix *prefix)
{
    PyObject *frozen = NULL, *row = PyDict_New();
    Result result = row ? freeze_all(self, values, prefix, &frozen) : RAISED;
    if (result == DONE && (PyDict_Update(row, self->pending) || PyDict_Update(row, frozen)))
        result = RAISED;
    if (result == DONE)
        result = write_row(self, row, (Text){0}, NULL, true);
    Py_XDECREF(frozen);
    Py_XDECREF(row);
    return result;
}

static Result try_log(Appender *self, PyObject *values, PyObject *given_step)
{
    Type type = NOTHING;
    Number step = {0};
    if (!PyDict_CheckExact(values) || (given_step && !read_number(given_step, &type, &step)))
        return PASSED_ON;
    if (type != NOTHING && (type != SIGNED || step.whole <= -MAX_STEP))
        return PASSED_ON;
    Prefix prefix;
    if (!read_prefix(self, &prefix))
        return RAISED;
    Result result = PASSED_ON;
    if (!PyDict_Size(self->pending) || (type == SIGNED && step.whole <= self->iter))
        result = write_row(self, values, prefix.text, type == SIGNED ? &step.whole : NULL, false);
    else if (type == NOTHING)
        result = log_with_pending(self, values, &prefix);
    Py_XDECREF(prefix.string);
    return result;
}

PyObject *shortcut_log(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    bool names_step = names && count == 1 && PyTuple_Size(names) == 1 &&
                      !PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names, 0), "step");
    Result result = PASSED_ON;
    if (count == 1 && !names)
        result = try_log(self, args[0], NULL);
    else if (names_step || (count == 2 && !names))
        result = try_log(self, args[0], args[1]);
    return finish(self, result, "log", args, count, names);
}

PyObject *shortcut_put(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    Result result = PASSED_ON;
    if (count == 2 && !names) {
        Prefix prefix;
        if (!read_prefix(self, &prefix))
            return NULL;
        result = set_frozen(self, self->pending, &prefix, args[0], args[1]);
        Py_XDECREF(prefix.string);
    }
    return finish(self, result, "put", args, count, names);
}

PyObject *shortcut_put_all(Appender *self, PyObject *values)
{
    Prefix prefix;
    if (!read_prefix(self, &prefix))
        return NULL;
    PyObject *row = NULL;
    Result result = PyDict_CheckExact(values) ? freeze_all(self, values, &prefix, &row) : PASSED_ON;
    if (result == DONE && appender_can_hold(self) != ACCEPTED)
        result = PASSED_ON;
    if (result == DONE && PyDict_Update(self->pending, row) < 0)
        result = RAISED;
    Py_XDECREF(row);
    Py_XDECREF(prefix.string);
    return finish(self, result, "put_all", &values, 1, NULL);
}

PyObject *shortcut_step(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    Result result = PASSED_ON;
    if (!count && !names && PyDict_Size(self->pending)) {
        result = write_row(self, self->pending, (Text){0}, NULL, true);
    } else if (!count && !names && appender_can_hold(self) == ACCEPTED) {
        self->iter++;
        result = DONE;
    }
    return finish(self, result, "step", args, count, names);
}
