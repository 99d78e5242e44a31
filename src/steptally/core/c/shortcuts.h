/* What the shortcuts share. A shortcut either does all that storage/stream.py would, or
 * changes nothing and passes the call on to it: so does every error, and a full queue. */
#include "caller.h"

#pragma GCC visibility push(hidden)

typedef enum { PASSED_ON, DONE, RAISED } Result;

static inline Body *empty_scratch(void)
{
    return empty_body(scratch);
}

PyObject *pass_on(Appender *self, const char *method, PyObject *const *args, Py_ssize_t count,
                  PyObject *names);

static inline PyObject *finish(Appender *self, Result result, const char *method,
                               PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    if (result == PASSED_ON)
        return pass_on(self, method, args, count, names);
    if (result != DONE)
        return NULL;
    /* Only 3.11 counts references to None. Py_NewRef would cost every row a further call. */
    if (Py_Version < 0x030C0000)
        Py_INCREF(Py_None);
    return Py_None;
}

/* This task's scope. `string` is NULL if there is none, and else must be given up. */
typedef struct {
    PyObject *string;
    Text text;
} Prefix;

static inline bool read_prefix(Appender *self, Prefix *prefix)
{
    *prefix = (Prefix){0};
    if (!self->get_prefix || self->get_prefix == Py_None)
        return true;
    Py_ssize_t size = 0;
    if ((prefix->string = PyObject_CallNoArgs(self->get_prefix)))
        prefix->text.data = PyUnicode_AsUTF8AndSize(prefix->string, &size);
    prefix->text.size = (size_t)size;
    if (!prefix->text.data)
        Py_CLEAR(prefix->string);
    return prefix->string != NULL;
}

static inline size_t row_limit(const Appender *self)
{
    return Py_MIN((size_t)self->queue->max_row_bytes, MAX_PLAIN_BYTES);
}

/* Say whether a call has one argument, and else a second that is unnamed or has this name. */
static inline bool read_option(PyObject *const *args, Py_ssize_t count, PyObject *names,
                               const char *name, PyObject **option)
{
    bool is_named = names && count == 1 && PyTuple_Size(names) == 1 &&
                    !PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names, 0), name);
    bool is_given = is_named || (count == 2 && !names);
    *option = is_given ? args[1] : Py_None;
    return is_given || (count == 1 && !names);
}

static inline bool has_pending(const Appender *self)
{
    return self->newest_count || PyDict_Size(self->pending);
}

/* The step's aggregates; NULL if there are none. */
static inline PyObject *pending_sums(const Appender *self)
{
    return PyDict_GetItem(self->pending, Py_None);
}

/* observe.c. The first adds the sums' values to `row`, and runs no Python. */
Result resolve_sums(Appender *self, PyObject *sums, PyObject *row);
bool note_sums_written(Appender *self);

/* Publish the row in `scratch`. If `ends_turn`, it holds all the pending values. */
static inline Result write_row(Appender *self, const int64_t *step, const int64_t *root_step,
                               double time, bool ends_turn)
{
    Queue *queue = self->queue;
    uint32_t size = (uint32_t)scratch->bytes.size;
    uint32_t array_bytes = (uint32_t)scratch->arrays.size;
    if (array_bytes && size + array_bytes + scratch->spared > row_limit(self))
        return PASSED_ON;
    Head head = {.size = (uint32_t)sizeof head + size + array_bytes,
                 .map_size = size,
                 .rows = 1,
                 .time = time};
    int64_t counter = self->iter;
    if (queue->refusal || !stamp(self, &head, step, !step, &counter))
        return PASSED_ON;
    if (root_step)
        head.root_step = *root_step;
    if (!queue_append_quickly(queue, &head, scratch))
        return PASSED_ON;

    self->iter = counter;
    if (step)
        end_step(self, *step);
    self->last_head = head;
    Body *spare = self->last_body; /* The body stays for `get_last`, without a copy. */
    self->last_body = scratch;
    scratch = empty_body(spare);
    scratch->wanted = (uintptr_t)queue->cursor;
    Py_CLEAR(self->last_kept);
    if (ends_turn) {
        self->turn++;
        forget_newest(self);
        if (PyDict_Size(self->pending))
            PyDict_Clear(self->pending);
    }
    bool may_be_due = queue->position - queue->woken_at >= (size_t)queue->wake_bytes;
    return !may_be_due || queue_wake_if_due(queue) ? DONE : RAISED;
}

#pragma GCC visibility pop
