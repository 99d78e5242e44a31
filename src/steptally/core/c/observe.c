/* `observe` of one number with no options, for a key that this step has already. It only adds to
 * that key's inbox, which storage/aggregates/ opens, empties and closes. */
#include "shortcuts.h"

#include <math.h>

#define INBOX_ITEMS 1024

static bool is_plain_weight(PyObject *weight)
{
    Type type;
    Number number;
    if (!(PyLong_CheckExact(weight) || PyFloat_CheckExact(weight)) ||
        !read_number(weight, &type, &number))
        return false;
    return type == REAL ? number.real > 0 && isfinite(number.real)
                        : number.whole > 0 && number.whole <= UINT32_MAX;
}

static Result add_to_inbox(Appender *self, PyObject *key, PyObject *value, PyObject *weight)
{
    PyObject *sums = pending_sums(self);
    PyObject *inbox = sums && PyDict_Check(sums) ? PyDict_GetItem(sums, key) : NULL;
    if (!inbox || !PyList_CheckExact(inbox) || self->queue->refusal)
        return PASSED_ON;
    Py_ssize_t size = PyList_Size(inbox);
    if (size >= INBOX_ITEMS)
        return PASSED_ON;
    if (PyList_Append(inbox, value) == 0 && PyList_Append(inbox, weight) == 0)
        return DONE;
    PyList_SetSlice(inbox, size, size + 1, NULL);
    return RAISED;
}

static Result try_observe(Appender *self, PyObject *key, PyObject *value, PyObject *weight)
{
    Type type;
    Number number;
    if (!PyUnicode_CheckExact(key) || !PyUnicode_GetLength(key) ||
        !read_number(value, &type, &number) || type == NOTHING ||
        (weight && !is_plain_weight(weight)))
        return PASSED_ON;
    Prefix prefix;
    if (!read_prefix(self, &prefix))
        return RAISED;
    key = prefix.text.size ? PyUnicode_Concat(prefix.string, key) : Py_NewRef(key);
    value = PyFloat_CheckExact(value) ? Py_NewRef(value)
                                      : number_object(type == BOOLEAN ? SIGNED : type, number);
    weight = weight ? Py_NewRef(weight) : PyLong_FromLong(1);
    Result result = key && value && weight ? add_to_inbox(self, key, value, weight) : RAISED;
    Py_XDECREF(key);
    Py_XDECREF(value);
    Py_XDECREF(weight);
    Py_XDECREF(prefix.string);
    return result;
}

PyObject *shortcut_observe(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *weight;
    Result result = PASSED_ON;
    if (count >= 2 && read_option(args + 1, count - 1, names, "weight", &weight))
        result = try_observe(self, args[0], args[1], count == 2 && !names ? NULL : weight);
    return finish(self, result, "observe", args, count, names);
}
