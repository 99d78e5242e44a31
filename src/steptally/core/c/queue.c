/* The caller's end of the queue. ../blocks.py explains the layout. */
#include "caller.h"

#include <sys/mman.h>
#include <sys/socket.h>

#define BLOCK_BYTES ((size_t)64 << 10)
#define MOST_WARM_BLOCKS 512
#define POPULATE_WRITE 23 /* Linux 5.14 has it, though older headers do not. */

static size_t ring_start(const Queue *queue)
{
    return (1 + queue->warm_blocks) * BLOCK_BYTES;
}

static size_t ring_bytes(const Queue *queue)
{
    return (size_t)queue->area.len - ring_start(queue);
}

PyObject *outcome_name(Outcome outcome)
{
    static const char *const names[] = {"accepted", "full", "stale", "closed", "out of steps"};
    return PyUnicode_FromString(names[outcome]);
}

Outcome queue_room(Queue *queue, size_t size, bool past_cap)
{
    if (!queue->has_area || !size)
        return ACCEPTED;
    if (!queue->area.buf)
        return CLOSED;
    uint64_t backlog = queue->position - released(queue);
    bool is_within_cap = past_cap || !backlog || backlog + size <= (size_t)queue->max_bytes;
    return is_within_cap && backlog + size <= ring_bytes(queue) - BLOCK_BYTES ? ACCEPTED : FULL;
}

static void begin_block(Queue *queue)
{
    uint64_t number = queue->written_to / BLOCK_BYTES, first_in_use = released(queue) / BLOCK_BYTES;
    size_t start = ring_start(queue) + queue->written_to % ring_bytes(queue);
    bool is_resident = false;
    for (size_t warm = 0; warm < queue->warm_blocks; warm++) {
        _Atomic uint64_t *holder = word(queue, WORD_HOLDERS + warm);
        uint64_t held = atomic_load_explicit(holder, memory_order_relaxed);
        if (held <= first_in_use) {
            atomic_store_explicit(holder, number + 1, memory_order_relaxed);
            start = (1 + warm) * BLOCK_BYTES;
            is_resident = held != 0;
            break;
        }
    }
    queue->cursor = (char *)queue->area.buf + start;
    queue->block_end = queue->cursor + BLOCK_BYTES;
#ifdef __linux__
    if (!is_resident) /* One call is cheaper than a fault a page. If it fails, they fault. */
        madvise(queue->cursor, BLOCK_BYTES, POPULATE_WRITE);
#endif
    (void)is_resident;
}

void queue_write(Queue *queue, const void *data, size_t size)
{
    while (size && queue->has_area) {
        if (queue->cursor == queue->block_end)
            begin_block(queue);
        size_t room = (size_t)(queue->block_end - queue->cursor), piece = size < room ? size : room;
        copy_bytes(queue->cursor, data, piece);
        queue->cursor += piece;
        queue->written_to += piece;
        data = (const char *)data + piece;
        size -= piece;
    }
}

typedef struct {
    char bytes[4096];
    size_t size;
} Gathered;

static void gather(Queue *queue, const Py_buffer *array, int axis, const char *from, Gathered *into)
{
    size_t item = (size_t)array->itemsize;
    for (Py_ssize_t index = 0; index < array->shape[axis]; index++) {
        const char *element = from + index * array->strides[axis];
        if (axis + 1 < array->ndim) {
            gather(queue, array, axis + 1, element, into);
            continue;
        }
        if (into->size + item > sizeof into->bytes) {
            queue_write(queue, into->bytes, into->size);
            into->size = 0;
        }
        copy_bytes(into->bytes + into->size, element, item);
        into->size += item;
    }
}

/* In C order, with no copy in between. Its items are at most 8 bytes. */
void queue_write_array(Queue *queue, const Py_buffer *array)
{
    if (!queue->has_area || PyBuffer_IsContiguous(array, 'C')) {
        queue_write(queue, array->buf, (size_t)array->len);
        return;
    }
    Gathered gathered = {.size = 0};
    gather(queue, array, 0, array->buf, &gathered);
    queue_write(queue, gathered.bytes, gathered.size);
}

bool queue_append_row(Queue *queue, const Head *head, const Body *body)
{
    if (queue_room(queue, head->size, false) != ACCEPTED)
        return false;
    fetch_pages((uintptr_t)queue->cursor, head->size); /* The next block usually follows. */
    queue_write(queue, head, sizeof *head);
    size_t done = 0;
    for (size_t index = 0; index < COUNT(Gap, body->gaps); index++) {
        const Gap *gap = &ITEMS(Gap, body->gaps)[index];
        queue_write(queue, body->bytes.data + done, gap->offset - done);
        queue_write(queue, gap->text.data, gap->text.size);
        done = gap->offset + gap->text.size;
    }
    queue_write(queue, body->bytes.data + done, body->bytes.size - done);
    queue_write(queue, body->arrays.data, body->arrays.size);
    queue_publish(queue, 1);
    return true;
}

bool queue_wake_if_due(Queue *queue)
{
    size_t due = (size_t)queue->wake_bytes;
    if (queue->position - queue->woken_at < due || !queue->area.buf || !queue->wake ||
        queue->position - released(queue) < due)
        return true;
    queue->woken_at = queue->position;
    PyObject *result = PyObject_CallNoArgs(queue->wake);
    Py_XDECREF(result);
    return result != NULL;
}

PyObject *try_send(PyObject *module, PyObject *arguments)
{
    (void)module;
    PyObject *end;
    const char *message;
    Py_ssize_t size;
    int flags;
    if (!PyArg_ParseTuple(arguments, "Oy#i", &end, &message, &size, &flags))
        return NULL;
    int descriptor = PyObject_AsFileDescriptor(end);
    if (descriptor < 0) /* Closed, and the send fails. */
        PyErr_Clear();
    return PyBool_FromLong(send(descriptor, message, (size_t)size, flags | MSG_DONTWAIT) > 0);
}

static PyObject *queue_new(PyTypeObject *type, PyObject *arguments, PyObject *options)
{
    (void)options;
    PyObject *area, *wake;
    Queue *self = (Queue *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    if (!PyArg_ParseTuple(arguments, "OnnnO", &area, &self->max_bytes, &self->max_row_bytes,
                          &self->wake_bytes, &wake))
        goto failed;
    self->wake = wake == Py_None ? NULL : Py_NewRef(wake);
    self->has_area = area != Py_None;
    if (!self->has_area)
        return (PyObject *)self;
    if (PyObject_GetBuffer(area, &self->area, PyBUF_WRITABLE) < 0)
        goto failed;
    self->warm_blocks = Py_MIN((size_t)self->area.len / BLOCK_BYTES / 9, MOST_WARM_BLOCKS);
    if (self->warm_blocks && ring_bytes(self) % BLOCK_BYTES == 0 &&
        (uintptr_t)self->area.buf % sizeof(uint64_t) == 0)
        return (PyObject *)self;
    PyErr_SetString(PyExc_ValueError, "the queue's area must be whole blocks");
failed:
    Py_DECREF((PyObject *)self);
    return NULL;
}

static PyObject *queue_refuse(Queue *self, PyObject *reason)
{
    PyObject *earlier = self->refusal;
    self->refusal = Py_NewRef(reason);
    Py_XDECREF(earlier);
    return Py_NewRef(Py_None);
}

static PyObject *queue_release(Queue *self, PyObject *unused)
{
    (void)unused;
    self->area.buf = NULL; /* First: unmapping lets other threads run. */
    Py_buffer area = self->area;
    self->area.obj = NULL;
    PyBuffer_Release(&area);
    return Py_NewRef(Py_None);
}

static PyObject *queue_accepted(Queue *self, PyObject *unused)
{
    (void)unused;
    return Py_BuildValue("KK", (unsigned long long)self->position, (unsigned long long)self->rows);
}

static PyObject *queue_mark(Queue *self, PyObject *argument)
{
    uint64_t position = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred())
        return NULL;
    Head head = {.size = sizeof head, .kind = KIND_MARK};
    Outcome outcome = self->refusal ? CLOSED : queue_room(self, sizeof head, true);
    if (outcome == ACCEPTED && position != self->position)
        outcome = STALE;
    if (outcome == ACCEPTED) {
        queue_write(self, &head, sizeof head);
        queue_publish(self, 0);
    }
    return outcome_name(outcome);
}

static int queue_traverse(Queue *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->wake);
    return 0;
}

static int queue_clear(Queue *self)
{
    Py_CLEAR(self->wake);
    return 0;
}

static void queue_dealloc(Queue *self)
{
    PyObject_GC_UnTrack(self);
    queue_clear(self);
    Py_XDECREF(self->refusal);
    PyBuffer_Release(&self->area);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"refuse", METHOD(queue_refuse), METH_O, NULL},
    {"release", METHOD(queue_release), METH_NOARGS, NULL},
    {"accepted", METHOD(queue_accepted), METH_NOARGS, NULL},
    {"mark", METHOD(queue_mark), METH_O, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"max_row_bytes", T_PYSSIZET, offsetof(Queue, max_row_bytes), READONLY, NULL},
    {"refusal", T_OBJECT, offsetof(Queue, refusal), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, queue_new},
    {Py_tp_dealloc, queue_dealloc},
    {Py_tp_traverse, queue_traverse},
    {Py_tp_clear, queue_clear},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec queue_spec = {
    .name = "steptally.core._compiled.Queue",
    .basicsize = sizeof(Queue),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};
