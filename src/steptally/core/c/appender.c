/* One stream's counter, pending row and last row, and the append for records that Python packed. */
#include "caller.h"

#define MAX_ITEM_BYTES 8

void forget_newest(Appender *self)
{
    for (Pair *pair = self->newest; pair < self->newest + self->newest_count; pair++) {
        Py_DECREF(pair->key);
        Py_DECREF(pair->value);
    }
    self->newest_count = 0;
}

/* Make `pending` whole. Its keys and values are plain, so no Python code runs. */
bool merge_newest(Appender *self)
{
    for (Pair *pair = self->newest; pair < self->newest + self->newest_count; pair++)
        if (PyDict_SetItem(self->pending, pair->key, pair->value) < 0)
            return false;
    forget_newest(self);
    return true;
}

static PyObject *appender_pending(Appender *self, void *unused)
{
    (void)unused;
    return merge_newest(self) ? Py_NewRef(self->pending) : NULL;
}

/* A records.Record, read in advance, since reading it can run Python code. */
typedef struct {
    Head head;
    int64_t step, advance;
    bool has_step;
    Py_buffer *parts;
    Py_ssize_t part_count;
} Record;

static bool read_record(PyObject *source, Record *record)
{
    PyObject *parts, *size, *step, *advance;
    Head *head = &record->head;
    if (!PyTuple_Check(source) || !PyArg_ParseTuple(source, "bO!OOOI", &head->kind, &PyTuple_Type,
                                                    &parts, &size, &step, &advance, &head->rows))
        return false;
    record->has_step = step != Py_None;
    if (record->has_step && (record->step = PyLong_AsLongLong(step), PyErr_Occurred()))
        return false;
    record->advance = advance == Py_None ? COUNTER_STAYS : PyLong_AsLongLong(advance);
    if (PyErr_Occurred())
        return false;

    Py_ssize_t count = PyTuple_Size(parts);
    if (!(record->parts = PyMem_Calloc((size_t)count, sizeof(Py_buffer))))
        return PyErr_NoMemory();
    size_t total = count ? sizeof(Head) : 0;
    while (record->part_count < count) {
        Py_buffer *part = &record->parts[record->part_count];
        if (PyObject_GetBuffer(PyTuple_GetItem(parts, record->part_count), part, PyBUF_STRIDES) < 0)
            return false;
        record->part_count++;
        if ((total += (size_t)part->len) > UINT32_MAX || part->itemsize > MAX_ITEM_BYTES)
            return false;
    }
    head->size = (uint32_t)total;
    head->map_size = count ? (uint32_t)record->parts[0].len : 0;
    return true;
}

static void free_records(Record *records, Py_ssize_t count)
{
    for (Record *record = records; record < records + count; record++) {
        while (record->part_count)
            PyBuffer_Release(&record->parts[--record->part_count]);
        PyMem_Free(record->parts);
    }
    PyMem_Free(records);
}

static Outcome write_records(Appender *self, Record *records, Py_ssize_t count, double time,
                             bool closing, const long long *root_step)
{
    Queue *queue = self->queue;
    int64_t counter = self->iter;
    size_t size = 0, rows = 0;
    for (Record *record = records; record < records + count; record++) {
        const int64_t *step = record->has_step ? &record->step : NULL;
        if (!stamp(self, &record->head, step, record->advance, &counter))
            return OUT_OF_STEPS;
        record->head.time = time;
        if (self->root && root_step)
            record->head.root_step = *root_step;
        size += record->head.size;
        rows += record->head.rows;
    }
    Outcome outcome = queue_room(queue, size, closing);
    if (outcome != ACCEPTED)
        return outcome;
    for (Record *record = records; record < records + count; record++) {
        if (record->part_count)
            queue_write(queue, &record->head, sizeof(Head));
        for (Py_ssize_t part = 0; part < record->part_count; part++)
            queue_write_array(queue, &record->parts[part]);
        if (record->has_step && !record->advance)
            end_step(self, record->step);
        if (record->head.kind == KIND_RESERVED)
            self->reserved_end = queue->written_to;
    }
    queue_publish(queue, rows);
    self->iter = counter;
    return ACCEPTED;
}

/* The keys are plain, and `taken` keeps the values alive, so no Python code runs. */
static void forget_taken(Appender *self, PyObject *taken)
{
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(taken, &position, &key, &value);)
        if (PyDict_GetItem(self->pending, key) == value)
            PyDict_DelItem(self->pending, key);
    self->turn++;
}

static PyObject *appender_append(Appender *self, PyObject *arguments)
{
    PyObject *list, *kept, *seen, *at_time, *at_root = Py_None, *taken = NULL;
    long long turn = 0, counter = 0;
    int closing;
    if (!PyArg_ParseTuple(arguments, "O!OOOp|O", &PyList_Type, &list, &kept, &seen, &at_time,
                          &closing, &at_root))
        return NULL;
    if (seen != Py_None && !PyArg_ParseTuple(seen, "LLO!", &turn, &counter, &PyDict_Type, &taken))
        return NULL;
    long long root_step = at_root == Py_None ? 0 : PyLong_AsLongLong(at_root);
    if (PyErr_Occurred())
        return NULL;
    double time = at_time == Py_None ? unix_time() : PyFloat_AsDouble(at_time);
    Py_ssize_t count = PyList_Size(list);
    Record *records = PyMem_Calloc((size_t)count, sizeof(Record));
    if (!records)
        return PyErr_NoMemory();
    for (Py_ssize_t index = 0; index < count && !PyErr_Occurred(); index++) {
        PyObject *source = PyList_GetItem(list, index);
        if (source && !read_record(source, &records[index]) && !PyErr_Occurred())
            PyErr_SetString(PyExc_ValueError, "append() takes a list of records");
    }
    if (PyErr_Occurred()) {
        free_records(records, count);
        return NULL;
    }

    Outcome outcome = STALE;
    if (self->queue->refusal && !closing)
        outcome = CLOSED;
    else if (!taken || (turn == self->turn && counter == self->iter))
        outcome = write_records(self, records, count, time, closing,
                                at_root == Py_None ? NULL : &root_step);
    if (outcome == ACCEPTED && taken)
        forget_taken(self, taken);
    if (outcome == ACCEPTED && count && PyBytes_CheckExact(kept)) {
        self->last_head = records[count - 1].head;
        Py_XDECREF(self->last_kept);
        self->last_kept = Py_NewRef(kept);
        empty_body(self->last_body);
    }
    free_records(records, count);
    return outcome != ACCEPTED || queue_wake_if_due(self->queue) ? outcome_name(outcome) : NULL;
}

static PyObject *appender_hold(Appender *self, PyObject *values)
{
    Outcome outcome = appender_can_hold(self);
    if (outcome == ACCEPTED && (!merge_newest(self) || PyDict_Update(self->pending, values) < 0))
        return NULL;
    return outcome_name(outcome);
}

static PyObject *appender_last(Appender *self, PyObject *unused)
{
    (void)unused;
    if (!self->last_head.size)
        return Py_NewRef(Py_None);
    Head head = self->last_head;
    PyObject *body = Py_XNewRef(self->last_kept);
    if (!body)
        body = body_as_bytes(self->last_body);
    return Py_BuildValue("y#N", (const char *)&head, (Py_ssize_t)sizeof head, body);
}

static PyObject *appender_new(PyTypeObject *type, PyObject *arguments, PyObject *options)
{
    (void)options;
    PyObject *queue, *root, *general;
    unsigned short stream;
    long long step;
    if (!PyArg_ParseTuple(arguments, "O!HLOO", QueueType, &queue, &stream, &step, &root, &general))
        return NULL;
    if (root != Py_None && Py_TYPE(root) != AppenderType)
        return PyErr_Format(PyExc_TypeError, "the root must be an Appender or None");
    Appender *self = (Appender *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->queue = (Queue *)Py_NewRef(queue);
    self->root = root == Py_None ? NULL : (Appender *)Py_NewRef(root);
    self->general = Py_NewRef(general);
    self->stream = stream;
    self->iter = self->next_step = step;
    if (!(self->last_body = PyMem_Calloc(1, sizeof(Body))))
        PyErr_NoMemory();
    if (!self->last_body || !(self->pending = PyDict_New()) || !(self->windows = PyDict_New()))
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* There is no tp_clear, so no field is ever NULL. A cycle is broken at its Python objects. */
static int appender_traverse(Appender *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->queue);
    Py_VISIT(self->root);
    Py_VISIT(self->general);
    Py_VISIT(self->pending);
    Py_VISIT(self->windows);
    Py_VISIT(self->get_prefix);
    return 0;
}

static void appender_dealloc(Appender *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF((PyObject *)self->queue);
    Py_XDECREF((PyObject *)self->root);
    Py_XDECREF(self->general);
    Py_XDECREF(self->pending);
    Py_XDECREF(self->windows);
    Py_XDECREF(self->get_prefix);
    Py_XDECREF(self->last_kept);
    forget_newest(self);
    free_body(self->last_body);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"log", METHOD(shortcut_log), METH_FASTCALL | METH_KEYWORDS,
     "log($self, values, step=None, *, root_step=None)\n--\n\nWrite one row. See "
     "EventStorage.log."},
    {"log_batch", METHOD(shortcut_log_batch), METH_FASTCALL | METH_KEYWORDS,
     "log_batch($self, columns, steps=None, *, root_step=None)\n--\n\n"
     "Write many rows. See EventStorage.log_batch."},
    {"put", METHOD(shortcut_put), METH_FASTCALL | METH_KEYWORDS,
     "put($self, key, value)\n--\n\nAdd a value to the pending row. See EventStorage.put."},
    {"step", METHOD(shortcut_step), METH_FASTCALL | METH_KEYWORDS,
     "step($self, flush=False)\n--\n\nWrite the pending row, and advance. See EventStorage.step."},
    {"observe", METHOD(shortcut_observe), METH_FASTCALL | METH_KEYWORDS,
     "observe($self, key, value, weight=1, *, std=False, quantiles=(), window=None)\n--\n\n"
     "Add to this step's statistics. See EventStorage.observe."},
    {"put_all", METHOD(shortcut_put_all), METH_O, NULL},
    {"append", METHOD(appender_append), METH_VARARGS, NULL},
    {"hold", METHOD(appender_hold), METH_O, NULL},
    {"last", METHOD(appender_last), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"iter", T_LONGLONG, offsetof(Appender, iter), 0, NULL},
    {"next_step", T_LONGLONG, offsetof(Appender, next_step), 0, NULL},
    {"reserved_end", T_ULONGLONG, offsetof(Appender, reserved_end), READONLY, NULL},
    {"turn", T_LONGLONG, offsetof(Appender, turn), READONLY, NULL},
    {"windows", T_OBJECT, offsetof(Appender, windows), READONLY, NULL},
    {"sums_written_at", T_DOUBLE, offsetof(Appender, sums_written_at), 0, NULL},
    {"get_prefix", T_OBJECT, offsetof(Appender, get_prefix), 0, NULL},
    {0},
};

static PyGetSetDef getters[] = {{"pending", (getter)appender_pending, NULL, NULL, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, appender_new},
    {Py_tp_dealloc, appender_dealloc},
    {Py_tp_traverse, appender_traverse},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_getset, getters},
    {0},
};

PyType_Spec appender_spec = {
    .name = "steptally.core._compiled.Appender",
    .basicsize = sizeof(Appender),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};
