/* `log`, `put` and `step` for plain values. */
#include "shortcuts.h"

#define MAX_PUT_BYTES 16384 /* Fits a row under the smallest cap. */

PyObject *pass_on(Appender *self, const char *method, PyObject *const *args, Py_ssize_t count,
                  PyObject *names)
{
    empty_scratch(); /* A packing that gave up may still hold strings. */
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
    Body *packed = empty_scratch();
    packed->is_map_alone = true;
    bool is_packed = pack_value(packed, value, MAX_PUT_BYTES, 0);
    packed->is_map_alone = false;
    if (!is_packed)
        return NULL;
    bool is_text = PyUnicode_CheckExact(value);
    PyObject *copy = is_text ? Py_NewRef(value) : body_as_bytes(packed);
    empty_body(packed);
    return is_text ? copy : call_library(&unpack, "ormsgpack", "unpackb", copy);
}

/* It takes over the pair's references. */
static inline Result hold(Appender *self, Pair pair)
{
    pair.hash = PyObject_Hash(pair.key);
    bool needs_dict = self->newest_count == MAX_NEWEST;
    for (int index = 0; index < self->newest_count; index++)
        needs_dict |= self->newest[index].hash == pair.hash;
    if (needs_dict && !merge_newest(self)) {
        Py_DECREF(pair.key);
        Py_DECREF(pair.value);
        return RAISED;
    }
    self->newest[self->newest_count++] = pair;
    return DONE;
}

/* Make a full key and a frozen value. Python may run meanwhile, so the check to hold comes last. */
static inline Result freeze_pair(Appender *self, const Prefix *prefix, PyObject *key,
                                 PyObject *value, Pair *pair)
{
    if (!is_plain_key(key, prefix->text))
        return PASSED_ON;
    pair->key = prefix->text.size ? PyUnicode_Concat(prefix->string, key) : Py_NewRef(key);
    pair->value = pair->key ? freeze(value) : NULL;
    if (pair->value && appender_can_hold(self) == ACCEPTED)
        return DONE;
    Py_XDECREF(pair->key);
    Py_XDECREF(pair->value);
    return PyErr_Occurred() ? RAISED : PASSED_ON;
}

/* Freezing makes containers, so a finalizer could change `values`: a copy is read instead. */
static Result freeze_all(Appender *self, PyObject *values, const Prefix *prefix, PyObject **row)
{
    PyObject *copy = PyDict_Copy(values), *key, *value;
    Result result = copy && (*row = PyDict_New()) ? DONE : RAISED;
    for (Py_ssize_t position = 0; result == DONE && PyDict_Next(copy, &position, &key, &value);) {
        Pair pair;
        if ((result = freeze_pair(self, prefix, key, value, &pair)) == DONE) {
            result = PyDict_SetItem(*row, pair.key, pair.value) == 0 ? DONE : RAISED;
            Py_DECREF(pair.key);
            Py_DECREF(pair.value);
        }
    }
    Py_XDECREF(copy);
    return result;
}

/* Write a row of the values that were put, the sums and `frozen`, which may be NULL. */
static Result write_with_pending(Appender *self, PyObject *frozen, const int64_t *step,
                                 const int64_t *root_step)
{
    PyObject *row = PyDict_New(), *key, *value;
    Result result = row && merge_newest(self) ? DONE : RAISED;
    PyObject *sums = pending_sums(self);
    for (Py_ssize_t at = 0; result == DONE && PyDict_Next(self->pending, &at, &key, &value);)
        if (value != sums) /* At a given step, what was put needs a row of its own. */
            result = step ? PASSED_ON : PyDict_SetItem(row, key, value) == 0 ? DONE : RAISED;
    if (result == DONE && step && *step < self->iter) /* A finalizer has logged meanwhile. */
        result = PASSED_ON;
    if (result == DONE && sums)
        result = resolve_sums(self, sums, row);
    if (result == DONE && frozen && PyDict_Update(row, frozen) < 0)
        result = RAISED;
    if (result == DONE)
        result = PyDict_Size(row) && pack_map(empty_scratch(), row, row_limit(self), 0)
                     ? write_row(self, step, root_step, unix_time(), true)
                     : PASSED_ON;
    Py_XDECREF(row);
    return result == DONE && sums && !note_sums_written(self) ? RAISED : result;
}

static Result log_with_pending(Appender *self, PyObject *values, const Prefix *prefix,
                               const int64_t *step, const int64_t *root_step)
{
    PyObject *frozen = NULL;
    Result result = freeze_all(self, values, prefix, &frozen);
    if (result == DONE)
        result = write_with_pending(self, frozen, step, root_step);
    Py_XDECREF(frozen);
    return result;
}

static inline Result try_log(Appender *self, PyObject *values, PyObject *given_step,
                             const int64_t *root_step)
{
    Type type = NOTHING;
    Number step = {0};
    if (!PyDict_CheckExact(values) ||
        (given_step != Py_None && !read_number(given_step, &type, &step)))
        return PASSED_ON;
    if (type != NOTHING && (type != SIGNED || step.whole <= -MAX_STEP))
        return PASSED_ON;
    Prefix prefix;
    if (!read_prefix(self, &prefix))
        return RAISED;
    Result result = PASSED_ON;
    if (!has_pending(self) || (type == SIGNED && step.whole < self->iter)) {
        if (prefix.text.size ? pack_scoped(empty_scratch(), values, prefix.text, row_limit(self))
                             : pack_map(empty_scratch(), values, row_limit(self), 0))
            result =
                write_row(self, type == SIGNED ? &step.whole : NULL, root_step, unix_time(), false);
    } else {
        int64_t given = step.whole;
        result = log_with_pending(self, values, &prefix, type == SIGNED ? &given : NULL, root_step);
    }
    Py_XDECREF(prefix.string);
    return result;
}

/* Say whether the call is a stream's `log(values, root_step=n)`, and read n. */
static bool read_root_step(const Appender *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *names, Number *root_step)
{
    PyObject *given;
    Type type;
    return self->root && names && read_option(args, count, names, "root_step", &given) &&
           read_number(given, &type, root_step) && type == SIGNED && root_step->whole > -MAX_STEP &&
           root_step->whole < MAX_STEP;
}

PyObject *shortcut_log(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *step;
    Number root_step;
    bool is_usual = read_option(args, count, names, "step", &step);
    Result result = is_usual || read_root_step(self, args, count, names, &root_step)
                        ? try_log(self, args[0], step, is_usual ? NULL : &root_step.whole)
                        : PASSED_ON;
    return finish(self, result, "log", args, count, names);
}

PyObject *shortcut_put(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    Result result = PASSED_ON;
    if (count == 2 && !names) {
        Prefix prefix;
        if (!read_prefix(self, &prefix))
            return NULL;
        Pair pair;
        if ((result = freeze_pair(self, &prefix, args[0], args[1], &pair)) == DONE)
            result = hold(self, pair);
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
    if (result == DONE && (!merge_newest(self) || PyDict_Update(self->pending, row) < 0))
        result = RAISED;
    Py_XDECREF(row);
    Py_XDECREF(prefix.string);
    return finish(self, result, "put_all", &values, 1, NULL);
}

static Result try_step(Appender *self)
{
    Body *body = empty_scratch();
    if (PyDict_Size(self->pending)) {
        if (pending_sums(self))
            return write_with_pending(self, NULL, NULL, NULL);
        if (!merge_newest(self))
            return RAISED;
        bool is_packed = pack_map(body, self->pending, row_limit(self), 0);
        return is_packed ? write_row(self, NULL, NULL, unix_time(), true) : PASSED_ON;
    }
    if (self->newest_count) {
        bool is_packed = pack_pairs(body, self->newest, self->newest_count, row_limit(self));
        return is_packed ? write_row(self, NULL, NULL, unix_time(), true) : PASSED_ON;
    }
    if (appender_can_hold(self) != ACCEPTED)
        return PASSED_ON;
    self->iter++;
    return DONE;
}

PyObject *shortcut_step(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    bool is_plain = !names && (!count || (count == 1 && args[0] == Py_False));
    return finish(self, is_plain ? try_step(self) : PASSED_ON, "step", args, count, names);
}
