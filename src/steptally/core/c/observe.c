/* `observe` without a window, and the values that a key with no options gives the row which ends
 * the step.
 *
 * The step's sums are a dict, as storage/aggregates/sums.py describes it. An observation adds the
 * four fields of a `Moments` to its key's inbox; or, with options, its floats as they are. The
 * collector is off while the sums are in hand, since making a container could run a finalizer that
 * ends the step. */
#include "shortcuts.h"
#include "statistics.h"

#include <math.h>

#define INBOX_ITEMS 2048
#define FLOATS_BYTES (1 << 18)
#define MAX_KEY_LENGTH 1000 /* Python sees whether a longer one has room for its suffixes. */
#define MAX_NAMED_KEYS 4096
#define CLAIM Py_None
#define CLOSURE Py_False

static PyObject *builtin_sum, *perf_counter, *options_name, *floats_name;
static PyObject *names_by_key; /* The keys that each observed key has in a row. */

static PyObject *import_from(const char *module, const char *name)
{
    PyObject *library = PyImport_ImportModule(module);
    PyObject *found = library ? PyObject_GetAttrString(library, name) : NULL;
    Py_XDECREF(library);
    return found;
}

bool prepare_observing(void)
{
    builtin_sum = import_from("builtins", "sum");
    perf_counter = builtin_sum ? import_from("time", "perf_counter") : NULL;
    options_name = perf_counter ? PyUnicode_InternFromString("options") : NULL;
    floats_name = options_name ? PyUnicode_InternFromString("floats") : NULL;
    names_by_key = floats_name ? PyDict_New() : NULL;
    return names_by_key != NULL;
}

static void drop_fields(PyObject **fields)
{
    for (int field = 0; field < FIELD_COUNT; field++)
        Py_XDECREF(fields[field]);
}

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

/* Python's own `sum` adds them up, because how that rounds depends on the version. */
static PyObject *sum_of_field(PyObject *inbox, int field)
{
    Py_ssize_t count = PyList_Size(inbox) / FIELD_COUNT;
    if (count == 1)
        return Py_NewRef(PyList_GetItem(inbox, field));
    PyObject *items = PyTuple_New(count);
    for (Py_ssize_t at = 0; items && at < count; at++)
        PyTuple_SetItem(items, at, Py_NewRef(PyList_GetItem(inbox, at * FIELD_COUNT + field)));
    PyObject *sum = items ? PyObject_CallFunctionObjArgs(builtin_sum, items, NULL) : NULL;
    Py_XDECREF(items);
    return sum;
}

static PyObject *extreme_of_field(PyObject *inbox, int field, int comparison)
{
    PyObject *best = PyList_GetItem(inbox, field);
    for (Py_ssize_t at = field + FIELD_COUNT, end = PyList_Size(inbox); at < end;
         at += FIELD_COUNT) {
        PyObject *item = PyList_GetItem(inbox, at);
        int is_better = PyObject_RichCompareBool(item, best, comparison);
        if (is_better < 0)
            return NULL;
        best = is_better ? item : best;
    }
    return Py_NewRef(best);
}

/* As Python's `combine`, to which it leaves a NaN. The fields must be dropped in any case. */
static Result combine(PyObject *inbox, PyObject **fields)
{
    for (int field = 0; field < FIELD_COUNT; field++) {
        fields[field] = field < LOWEST
                            ? sum_of_field(inbox, field)
                            : extreme_of_field(inbox, field, field == LOWEST ? Py_LT : Py_GT);
        if (!fields[field])
            return RAISED;
    }
    PyObject *sum = fields[WEIGHTED_SUM];
    return PyFloat_CheckExact(sum) && isnan(PyFloat_AsDouble(sum)) ? PASSED_ON : DONE;
}

static PyObject *new_inbox(PyObject **fields)
{
    PyObject *inbox = PyList_New(FIELD_COUNT);
    for (int field = 0; inbox && field < FIELD_COUNT; field++)
        PyList_SetItem(inbox, field, Py_NewRef(fields[field]));
    return inbox;
}

static Result add_to_inbox(PyObject *inbox, PyObject **fields)
{
    for (int field = 0; field < FIELD_COUNT; field++)
        if (PyList_Append(inbox, fields[field]) < 0) {
            PyList_SetSlice(inbox, PyList_Size(inbox) - field, PY_SSIZE_T_MAX, NULL);
            return RAISED;
        }
    return DONE;
}

/* Give the key a new inbox, which has just these fields. */
static Result set_inbox(Appender *self, PyObject *key, PyObject **fields)
{
    PyObject *sums = pending_sums(self), *inbox = new_inbox(fields);
    sums = sums ? Py_NewRef(sums) : inbox ? PyDict_New() : NULL;
    bool is_set = inbox && sums && PyDict_SetItem(sums, key, inbox) == 0 &&
                  PyDict_SetItem(self->pending, Py_None, sums) == 0;
    Py_XDECREF(inbox);
    Py_XDECREF(sums);
    return is_set ? DONE : RAISED;
}

static Result add_to_full_inbox(Appender *self, PyObject *key, PyObject *inbox, PyObject **fields)
{
    PyObject *all = PyList_GetSlice(inbox, 0, PY_SSIZE_T_MAX), *combined[FIELD_COUNT] = {0};
    Result result = all && add_to_inbox(all, fields) == DONE ? combine(all, combined) : RAISED;
    if (result == DONE)
        result = set_inbox(self, key, combined);
    drop_fields(combined);
    Py_XDECREF(all);
    return result;
}

static bool is_open(const Appender *self, PyObject *sums)
{
    return appender_can_hold(self) == ACCEPTED && !(sums && PyDict_GetItem(sums, CLOSURE));
}

static Result add_to_sums(Appender *self, PyObject *key, PyObject **fields)
{
    PyObject *sums = pending_sums(self), *inbox = sums ? PyDict_GetItem(sums, key) : NULL;
    if (!is_open(self, sums))
        return PASSED_ON;
    if (inbox ? !PyList_CheckExact(inbox)
              : !is_plain_key(key, (Text){0}) || PyUnicode_GetLength(key) > MAX_KEY_LENGTH)
        return PASSED_ON;
    if (!fields[WEIGHT])
        return DONE;
    if (inbox && PyList_Size(inbox) < INBOX_ITEMS)
        return add_to_inbox(inbox, fields);
    if (inbox && PyDict_GetItem(sums, CLAIM))
        return PASSED_ON;
    bool collects = PyGC_Disable();
    Result result =
        inbox ? add_to_full_inbox(self, key, inbox, fields) : set_inbox(self, key, fields);
    if (collects)
        PyGC_Enable();
    return result;
}

static Result observe_plainly(Appender *self, PyObject *key, PyObject *value, PyObject *weight)
{
    PyObject *fields[FIELD_COUNT] = {0};
    bool is_read = number_fields(value, weight, fields) || array_fields(value, weight, fields);
    /* The sums are fetched only now: taking an array can run Python, and that can end the step. */
    Result result = PyErr_Occurred() ? RAISED
                    : is_read        ? add_to_sums(self, key, fields)
                                     : PASSED_ON;
    drop_fields(fields);
    return result;
}

typedef struct {
    PyObject *weight, *std, *quantiles; /* NULL unless it was given. */
} Given;

/* `options` are a key's `Options`, whose quantiles are in order. */
static bool has_options(PyObject *options, Given given)
{
    PyObject *quantiles = PyTuple_GetItem(options, 1);
    if (!quantiles || PyTuple_GetItem(options, 0) != (given.std ? given.std : Py_False) ||
        PyTuple_GetItem(options, 2) != Py_None)
        return false;
    Py_ssize_t count = PyTuple_Size(quantiles);
    if (!given.quantiles)
        return count == 0;
    bool is_list = PyList_CheckExact(given.quantiles);
    if (!(is_list || PyTuple_CheckExact(given.quantiles)) || Py_SIZE(given.quantiles) != count)
        return false;
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *one = (is_list ? PyList_GetItem : PyTuple_GetItem)(given.quantiles, at);
        if (!(PyFloat_CheckExact(one) || PyLong_CheckExact(one)) ||
            PyObject_RichCompareBool(one, PyTuple_GetItem(quantiles, at), Py_EQ) != 1)
            return false;
    }
    return true;
}

static Result add_floats(PyObject *floats, Text added)
{
    Py_ssize_t size = PyByteArray_CheckExact(floats) ? PyByteArray_Size(floats) : FLOATS_BYTES;
    if (size >= FLOATS_BYTES)
        return PASSED_ON;
    if (PyByteArray_Resize(floats, size + (Py_ssize_t)added.size) < 0)
        return RAISED;
    copy_bytes(PyByteArray_AsString(floats) + size, added.data, added.size);
    return DONE;
}

/* Add to the `floats` of a key that is `Detailed` in this step already. */
static Result observe_in_detail(Appender *self, PyObject *key, PyObject *value, Given given)
{
    Type type;
    Number number;
    Text added = {(const char *)&number.real, sizeof number.real};
    if (read_number(value, &type, &number) ? type != REAL || given.weight
                                           : !counted_floats(value, given.weight, &added))
        return PASSED_ON;
    PyObject *sums = pending_sums(self), *detailed = sums ? PyDict_GetItem(sums, key) : NULL;
    if (!detailed || PyList_CheckExact(detailed) || !is_open(self, sums))
        return PASSED_ON;
    PyObject *options = PyObject_GetAttr(detailed, options_name);
    PyObject *floats = options ? PyObject_GetAttr(detailed, floats_name) : NULL;
    bool is_alike = floats && has_options(options, given);
    Result result = is_alike ? add_floats(floats, added) : PyErr_Occurred() ? RAISED : PASSED_ON;
    Py_XDECREF(options);
    Py_XDECREF(floats);
    return result;
}

static Result try_observe(Appender *self, PyObject *key, PyObject *value, Given given)
{
    Prefix prefix;
    if (!PyUnicode_CheckExact(key) || !PyUnicode_GetLength(key))
        return PASSED_ON;
    if (!read_prefix(self, &prefix))
        return RAISED;
    key = prefix.text.size ? PyUnicode_Concat(prefix.string, key) : Py_NewRef(key);
    Result result = !key ? RAISED
                    : given.std || given.quantiles
                        ? observe_in_detail(self, key, value, given)
                        : observe_plainly(self, key, value, given.weight);
    Py_XDECREF(key);
    Py_XDECREF(prefix.string);
    return result;
}

static bool read_given(PyObject *const *args, Py_ssize_t count, PyObject *names, Given *given)
{
    *given = (Given){.weight = count == 3 ? args[2] : NULL};
    for (Py_ssize_t at = 0; names && at < PyTuple_Size(names); at++) {
        PyObject *name = PyTuple_GetItem(names, at);
        PyObject **option = !PyUnicode_CompareWithASCIIString(name, "weight") ? &given->weight
                            : !PyUnicode_CompareWithASCIIString(name, "std")  ? &given->std
                            : !PyUnicode_CompareWithASCIIString(name, "quantiles")
                                ? &given->quantiles
                                : NULL;
        if (!option || *option)
            return false;
        *option = args[count + at];
    }
    return count == 2 || count == 3;
}

PyObject *shortcut_observe(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    Given given;
    bool is_usual = read_given(args, count, names, &given);
    Result result = is_usual ? try_observe(self, args[0], args[1], given) : PASSED_ON;
    return finish(self, result, "observe", args, count, names);
}

/* Return, borrowed, the keys of the mean, the two extremes and the count. */
static PyObject *names_of(PyObject *key)
{
    static const char *const suffixes[FIELD_COUNT] = {"mean", "min", "max", "count"};
    PyObject *names = PyDict_GetItem(names_by_key, key);
    if (names)
        return names;
    if (PyDict_Size(names_by_key) == MAX_NAMED_KEYS)
        PyDict_Clear(names_by_key);
    names = PyTuple_New(FIELD_COUNT);
    for (int at = 0; names && at < FIELD_COUNT; at++) {
        PyObject *name = PyUnicode_FromFormat("%U/%s", key, suffixes[at]);
        if (!name || PyTuple_SetItem(names, at, name) < 0)
            Py_CLEAR(names);
    }
    bool is_kept = names && PyDict_SetItem(names_by_key, key, names) == 0;
    Py_XDECREF(names);
    return is_kept ? names : NULL;
}

static bool read_exactly(PyObject *value, double *real)
{
    Type type;
    Number number;
    if (!read_number(value, &type, &number))
        return false;
    *real = type == REAL ? number.real : (double)number.whole;
    return type == REAL || fabs(*real) < EXACT_IN_A_DOUBLE;
}

static Result add_statistics(PyObject *row, PyObject *key, PyObject **fields)
{
    double sum, weight;
    if (!read_exactly(fields[WEIGHTED_SUM], &sum) || !read_exactly(fields[WEIGHT], &weight))
        return PASSED_ON;
    PyObject *names = names_of(key);
    /* Python's sum starts from 0, and so is never -0.0. */
    PyObject *mean = names ? PyFloat_FromDouble((sum + 0.0) / weight) : NULL;
    PyObject *values[FIELD_COUNT] = {mean, fields[LOWEST], fields[HIGHEST], fields[WEIGHT]};
    bool is_added = mean != NULL;
    for (int at = 0; is_added && at < FIELD_COUNT; at++)
        is_added = PyDict_SetItem(row, PyTuple_GetItem(names, at), values[at]) == 0;
    Py_XDECREF(mean);
    return is_added ? DONE : RAISED;
}

Result resolve_sums(Appender *self, PyObject *sums, PyObject *row)
{
    PyObject *key, *inbox;
    Result result = DONE;
    bool collects = PyGC_Disable();
    for (Py_ssize_t position = 0; result == DONE && PyDict_Next(sums, &position, &key, &inbox);) {
        PyObject *fields[FIELD_COUNT] = {0};
        /* Neither a claim nor a closure is a list. A window that ends needs a note in the journal.
         */
        bool is_plain = PyList_CheckExact(inbox) && !PyDict_GetItem(self->windows, key);
        result = is_plain ? combine(inbox, fields) : PASSED_ON;
        if (result == DONE)
            result = add_statistics(row, key, fields);
        drop_fields(fields);
    }
    if (collects)
        PyGC_Enable();
    return result;
}

bool note_sums_written(Appender *self)
{
    PyObject *now = PyObject_CallNoArgs(perf_counter);
    if (now)
        self->sums_written_at = PyFloat_AsDouble(now);
    Py_XDECREF(now);
    return !PyErr_Occurred();
}
