/* The caller's side: shortcuts.c, columns.c, observe.c, pack*.c, numbers.c -> appender.c -> queue.c
 *
 * The GIL is the only lock. From reading the queue's state to publishing a record, nothing may
 * call Python, make a container or raise: any of those can run a finalizer that logs. */
#include "common.h"

#include <stdatomic.h>

#pragma GCC visibility push(hidden)

/* Also takes None and bools. An int past int64 is rare, and left to Python. */
static inline bool read_number(PyObject *value, Type *type, Number *number)
{
    if (PyFloat_CheckExact(value)) {
        *type = REAL;
        number->real = PyFloat_AsDouble(value);
        return true;
    }
    if (PyLong_CheckExact(value)) {
        int overflow;
        *type = SIGNED;
        number->whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow;
    }
    if (value == Py_None || PyBool_Check(value)) {
        *type = value == Py_None ? NOTHING : BOOLEAN;
        number->bits = value == Py_True;
        return true;
    }
    return read_numpy_scalar(value, type, number);
}

/* pack.c. These return false, with no exception set, for whatever they leave to Python. */
typedef struct {
    PyObject *key, *value;
    Py_hash_t hash;
} Pair;

/* Long ASCII stays in its str and leaves a gap in the bytes, so that it is copied only once. */
typedef struct {
    size_t offset;
    Text text;
    PyObject *string; /* A reference. Giving up a plain str runs no Python code. */
} Gap;

typedef struct {
    Buffer bytes, gaps;
    Buffer arrays;     /* They follow the map. `get_last` needs this copy of them. */
    size_t spared;     /* The bytes that narrowed arrays have lost. They count against the limit. */
    bool is_map_alone; /* Then it takes no arrays, and leaves lists as they are. */
    uintptr_t wanted;  /* A guess at its place in the queue, past what has been prefetched. */
} Body;

extern Body *scratch; /* Used only between two points at which Python can run. */

static inline Body *empty_body(Body *body)
{
    for (size_t index = 0; index < COUNT(Gap, body->gaps); index++)
        Py_DECREF(ITEMS(Gap, body->gaps)[index].string);
    body->bytes.size = body->gaps.size = body->arrays.size = body->spared = 0;
    body->bytes.has_failed = body->gaps.has_failed = body->arrays.has_failed = false;
    return body;
}

void free_body(Body *body);
PyObject *body_as_bytes(Body *body);

bool prepare_packing(void);
bool is_plain_key(PyObject *key, Text prefix);
bool pack_map_size(Buffer *out, Py_ssize_t size);
bool pack_key(Buffer *out, PyObject *key, Text prefix, bool is_top);
bool pack_number(Buffer *out, Type type, Number number);
bool pack_value(Body *body, PyObject *value, size_t limit, int depth);
bool pack_map(Body *body, PyObject *map, size_t limit, int depth);
bool pack_scoped(Body *body, PyObject *map, Text prefix, size_t limit);
bool pack_pairs(Body *body, const Pair *pairs, int count, size_t limit);

/* pack_arrays.c */
bool pack_array(Body *body, PyObject *array, size_t limit, int most_axes);
bool pack_list_as_array(Body *body, PyObject *list, size_t limit);

/* queue.c */
typedef enum { ACCEPTED, FULL, STALE, CLOSED, OUT_OF_STEPS } Outcome;

typedef struct {
    PyObject_HEAD
    Py_buffer area; /* Its `buf` is NULL if there is none, or no longer. */
    bool has_area;
    size_t warm_blocks;
    uint64_t position, rows, woken_at;
    uint64_t written_to;      /* Runs ahead of `position` while a record is being copied. */
    char *cursor, *block_end; /* Where that is in the area. */
    Py_ssize_t max_bytes, max_row_bytes, wake_bytes;
    PyObject *wake, *refusal;
} Queue;

extern PyType_Spec queue_spec;
PyObject *outcome_name(Outcome outcome);
Outcome queue_room(Queue *queue, size_t size, bool past_cap);
void queue_write(Queue *queue, const void *data, size_t size);
void queue_write_array(Queue *queue, const Py_buffer *array);
bool queue_wake_if_due(Queue *queue); /* Calls Python. */
PyObject *try_send(PyObject *module, PyObject *arguments);
bool queue_append_row(Queue *queue, const Head *head, const Body *body);

/* The rest of the queue is inline, so that most rows reach it without a call. */
enum { WORD_ACCEPTED = 0, WORD_RELEASED = 8, WORD_HOLDERS = 16 };

static inline _Atomic uint64_t *word(const Queue *queue, size_t index)
{
    return (_Atomic uint64_t *)queue->area.buf + index;
}

static inline uint64_t released(const Queue *queue)
{
    return atomic_load_explicit(word(queue, WORD_RELEASED), memory_order_acquire);
}

static inline void queue_publish(Queue *queue, uint64_t rows)
{
    queue->rows += rows;
    queue->position = queue->written_to;
    if (queue->area.buf)
        atomic_store_explicit(word(queue, WORD_ACCEPTED), queue->position, memory_order_release);
}

typedef struct __attribute__((packed, may_alias)) {
    Head head;
} UnalignedHead;

/* As `queue_append_row`, at once for a row that fits both the block and the cap. The head stays in
 * registers as long as no call gets its address. Else GCC copies it with `rep movs`, and a short
 * row costs a third more. */
__attribute__((always_inline)) static inline bool
queue_append_quickly(Queue *queue, const Head *head, const Body *body)
{
    char *at = queue->cursor;
    if (!(body->gaps.size | body->arrays.size) && queue->area.buf &&
        head->size <= (uintptr_t)queue->block_end - (uintptr_t)at &&
        queue->position - released(queue) + head->size <= (size_t)queue->max_bytes) {
        queue->cursor += head->size;
        queue->written_to += head->size;
        claim_ahead(at, head->size);
        ((UnalignedHead *)at)->head = *head;
        copy_bytes(at + sizeof *head, body->bytes.data, head->map_size);
        queue_publish(queue, 1);
        return true;
    }
    Head copy = *head;
    return queue_append_row(queue, &copy, body);
}

/* appender.c, shortcuts.c, columns.c, observe.c */
#define MAX_NEWEST 64

typedef struct Appender {
    PyObject_HEAD
    Queue *queue;
    struct Appender *root;
    PyObject *general, *pending, *windows, *get_prefix;
    double sums_written_at;
    long long iter, next_step, turn;
    unsigned long long reserved_end;
    uint16_t stream;
    Head last_head;      /* Its size is 0 until there is a last row. */
    PyObject *last_kept; /* The last row's body if Python packed it, and else: */
    Body *last_body;
    /* The newest pending values. They go into the dict only if something needs it. */
    int newest_count;
    Pair newest[MAX_NEWEST];
} Appender;

extern PyType_Spec appender_spec;
bool merge_newest(Appender *self);
void forget_newest(Appender *self);
PyObject *shortcut_log(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *shortcut_put(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *shortcut_step(Appender *self, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *shortcut_log_batch(Appender *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *names);
PyObject *shortcut_observe(Appender *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *names);
PyObject *shortcut_put_all(Appender *self, PyObject *values);
bool prepare_observing(void);

#define COUNTER_STAYS (-1)

static inline double unix_time(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)((int64_t)now.tv_sec * 1000000000 + now.tv_nsec) / 1e9;
}

/* Put a head at `step`, or else at the counter, and move that on. False if it would overflow. */
static inline bool stamp(const Appender *self, Head *head, const int64_t *step, int64_t advance,
                         int64_t *counter)
{
    head->step = step ? *step : *counter;
    head->stream = self->stream;
    head->has_root = self->root != NULL;
    head->root_step = self->root ? Py_MAX(self->root->iter, self->root->next_step) : 0;
    if (head->step > MAX_STEP - (advance > 0 ? advance : 1))
        return false;
    if (advance == COUNTER_STAYS)
        return true;
    return !__builtin_add_overflow(head->step > *counter ? head->step : *counter, advance, counter);
}

/* A `log` at a given step leaves the counter there, but the streams go on to the next one. */
static inline void end_step(Appender *self, int64_t step)
{
    self->next_step = Py_MAX(self->next_step, step + 1);
}

static inline Outcome appender_can_hold(const Appender *self)
{
    return self->queue->refusal ? CLOSED : self->iter == MAX_STEP ? OUT_OF_STEPS : ACCEPTED;
}

#pragma GCC visibility pop
