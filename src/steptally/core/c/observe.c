/* `observe` with no options, for a key that this step has already. It only adds the four fields of
 * a `Moments` to that key's inbox, which storage/aggregates/ opens, empties and closes. */
#include "shortcuts.h"

#include <math.h>

#define INBOX_ITEMS 2048
#define PART_VALUES (1 << 15)
#define EXACT_IN_A_DOUBLE 0x1p53

enum { WEIGHTED_SUM, WEIGHT, LOWEST, HIGHEST, FIELD_COUNT };

typedef struct {
    Py_buffer view;
    Layout layout;
} Array;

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

static bool number_fields(PyObject *value, PyObject *weight, PyObject **fields)
{
    Type type;
    Number number;
    if (!read_number(value, &type, &number) || type == NOTHING ||
        (weight && !is_plain_weight(weight)))
        return false;
    value = PyFloat_CheckExact(value) ? Py_NewRef(value)
                                      : number_object(type == BOOLEAN ? SIGNED : type, number);
    fields[WEIGHTED_SUM] = value && weight ? PyNumber_Multiply(value, weight) : Py_XNewRef(value);
    fields[WEIGHT] = weight ? Py_NewRef(weight) : PyLong_FromLong(1);
    fields[LOWEST] = value;
    fields[HIGHEST] = Py_XNewRef(value);
    return true;
}

static inline double real_at(const void *data, Layout layout, Py_ssize_t index)
{
    Number number = read_raw(layout, (const char *)data + (size_t)index * layout.size);
    return layout.type == REAL      ? number.real
           : layout.type == SIGNED  ? (double)number.whole
           : layout.type == BOOLEAN ? number.bits != 0
                                    : (double)number.bits;
}

/* Inlined, so that each usual layout gets a loop of its own. */
__attribute__((always_inline)) static inline bool sum_up(const Array *values, Layout layout,
                                                         const Array *weights, double *found)
{
    Py_ssize_t count = values->view.len / values->view.itemsize;
    double sum = 0, total = weights ? 0 : (double)count, lowest = INFINITY, highest = -INFINITY;
    if (count > PART_VALUES)
        return false;
    for (Py_ssize_t index = 0; index < count; index++) {
        double value = real_at(values->view.buf, layout, index);
        double weight = weights ? real_at(weights->view.buf, weights->layout, index) : 1;
        if (weight == 0)
            continue;
        if (weight < 0)
            return false;
        sum += value * weight;
        if (weights)
            total += weight;
        lowest = lowest < value ? lowest : value;
        highest = highest > value ? highest : value;
    }
    memcpy(found, (double[]){sum, total, lowest + 0.0, highest + 0.0}, FIELD_COUNT * sizeof sum);
    return isfinite(sum) && total < EXACT_IN_A_DOUBLE &&
           (layout.type == REAL || (-EXACT_IN_A_DOUBLE < lowest && highest < EXACT_IN_A_DOUBLE));
}

static bool sum_up_any(const Array *values, const Array *weights, double *found)
{
    const Py_buffer *view = &values->view;
    if (weights &&
        (weights->view.ndim != view->ndim ||
         memcmp(weights->view.shape, view->shape, (size_t)view->ndim * sizeof(Py_ssize_t))))
        return false;
    if (!weights && values->layout.type == REAL && values->layout.size == sizeof(double))
        return sum_up(values, (Layout){REAL, sizeof(double)}, NULL, found);
    if (!weights && values->layout.type == REAL && values->layout.size == sizeof(float))
        return sum_up(values, (Layout){REAL, sizeof(float)}, NULL, found);
    if (!weights && values->layout.type == SIGNED && values->layout.size == sizeof(int64_t))
        return sum_up(values, (Layout){SIGNED, sizeof(int64_t)}, NULL, found);
    return sum_up(values, values->layout, weights, found);
}

static bool take_array(PyObject *given, Array *array)
{
    char code;
    return view_numbers(given, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT, &array->view, &code,
                        &array->layout);
}

/* If no value has a weight, the fields stay NULL. */
static bool array_fields(PyObject *value, PyObject *weight, PyObject **fields)
{
    Array values, weights;
    double found[FIELD_COUNT];
    if (!take_array(value, &values))
        return false;
    bool has_weights = weight && take_array(weight, &weights);
    bool is_summed = values.view.ndim && (has_weights || !weight) &&
                     sum_up_any(&values, has_weights ? &weights : NULL, found);
    PyBuffer_Release(&values.view);
    if (has_weights)
        PyBuffer_Release(&weights.view);
    for (int field = 0; is_summed && found[WEIGHT] > 0 && field < FIELD_COUNT; field++) {
        bool is_whole = field == WEIGHT ? found[WEIGHT] == floor(found[WEIGHT])
                                        : field != WEIGHTED_SUM && values.layout.type != REAL;
        fields[field] = (is_whole ? PyLong_FromDouble : PyFloat_FromDouble)(found[field]);
    }
    return is_summed;
}

static PyObject *open_inbox(const Appender *self, PyObject *key)
{
    PyObject *sums = pending_sums(self);
    PyObject *inbox = sums && PyDict_Check(sums) ? PyDict_GetItem(sums, key) : NULL;
    bool has_room = inbox && PyList_CheckExact(inbox) && PyList_Size(inbox) < INBOX_ITEMS;
    return has_room && !self->queue->refusal ? inbox : NULL;
}

static Result add_to_inbox(PyObject *inbox, PyObject **fields)
{
    for (int field = 0; field < FIELD_COUNT && fields[field]; field++)
        if (PyList_Append(inbox, fields[field]) < 0) {
            PyList_SetSlice(inbox, PyList_Size(inbox) - field, PY_SSIZE_T_MAX, NULL);
            return RAISED;
        }
    return DONE;
}

static Result try_observe(Appender *self, PyObject *key, PyObject *value, PyObject *weight)
{
    Prefix prefix;
    if (!PyUnicode_CheckExact(key) || !PyUnicode_GetLength(key))
        return PASSED_ON;
    if (!read_prefix(self, &prefix))
        return RAISED;
    key = prefix.text.size ? PyUnicode_Concat(prefix.string, key) : Py_NewRef(key);
    PyObject *fields[FIELD_COUNT] = {0};
    bool is_read =
        key && (number_fields(value, weight, fields) || array_fields(value, weight, fields));
    /* Only now: taking an array can run Python, and that can end the step. */
    PyObject *inbox = is_read && !PyErr_Occurred() ? open_inbox(self, key) : NULL;
    Result result = inbox ? add_to_inbox(inbox, fields) : PyErr_Occurred() ? RAISED : PASSED_ON;
    for (int field = 0; field < FIELD_COUNT; field++)
        Py_XDECREF(fields[field]);
    Py_XDECREF(key);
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
