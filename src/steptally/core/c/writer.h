/* The writer's side: batch.c -> parse.c -> rows.c -> text.c, events.c -> arrays.c -> digits.h */
#include "digits.h"

#pragma GCC visibility push(hidden)

#define NO_KEY UINT32_MAX

/* Numbers in C order, still in their record. Neither they nor the sizes need be aligned. */
typedef struct {
    const char *values;
    const char *shape; /* A uint64 for each axis. Only a single axis can be empty. */
    uint32_t count;
    uint8_t axes, type, item_size;
    bool has_nonfinite;
} Array;

static inline size_t axis_length(const Array *array, int axis)
{
    uint64_t length;
    memcpy(&length, array->shape + 8 * axis, sizeof length);
    return length;
}

static inline Number array_item(const Array *array, size_t index)
{
    return read_raw((Layout){array->type, array->item_size},
                    array->values + index * array->item_size);
}

/* A value. Those inside a list or a map follow it. A row is a map that begins with its stamps. */
typedef struct {
    uint8_t type;
    uint32_t key;
    uint32_t span; /* How many cells it is, with those inside it. */
    uint32_t size;
    union {
        const char *text;
        char digits[MAX_DIGITS]; /* A float's. */
        Array array;
    };
    Number number;
} Cell;

typedef struct {
    Text name;
    uint32_t parent;
    uint32_t next; /* The key that followed it last time, which is the first guess. */
    uint32_t leaf; /* Its place in `keys()`, once it has had a value of its own. */
    uint32_t json_start, json_size;
    uint32_t types; /* A bit for each type that its own values have had. */
} Key;

typedef struct {
    PyObject_HEAD
    Py_buffer data;       /* The records, which the texts point into. */
    PyObject *key_lookup; /* From a parent and a name to an index in `keys`. */
    PyObject *flat_keys;  /* Made when first asked for: each sink asks. */
    Buffer cells, keys, leaves;
    Buffer json_names; /* Each key as JSON, with its colon. */
    uint32_t last_key;
    long long first_step, highest_step;
    double latest_time;
    size_t first_nonfinite; /* A cell's index. 0 is a row's own, and so means none. */
    size_t text_bytes, array_items;
    PyThreadState *thread; /* Set while an encoder works without the GIL. */
    int stream;
    bool has_digits;
} Rows;

/* Say whether it is a NaN or an infinity, or an array with one. */
static inline bool is_nonfinite(const Cell *cell)
{
    return cell->type == REAL ? !__builtin_isfinite(cell->number.real)
                              : cell->type == ARRAY && cell->array.has_nonfinite;
}

/* A branch, not a load of `span`, so that the walk does not wait for each cell to arrive. */
static inline const Cell *next_cell(const Cell *cell, bool enters_maps)
{
    if (__builtin_expect(cell->type < LIST, 1))
        return cell + 1;
    __asm__ volatile(""); /* Else the compiler may turn the branch back into a choice of loads. */
    return cell + (enters_maps && cell->type == MAP ? 1 : cell->span);
}

#define FOR_EACH_ROW(row, rows)                                                                    \
    for (Cell *row = ITEMS(Cell, (rows)->cells), *last_ = row + COUNT(Cell, (rows)->cells);        \
         row < last_; row += row->span)
#define FOR_EACH_INSIDE(cell, outer)                                                               \
    for (const Cell *cell = (outer) + 1; cell < (outer) + (outer)->span;                           \
         cell = next_cell(cell, false))
/* The cells that flat formats have a place for: maps are opened, and lists are not. */
#define IS_BRANCH(cell) ((cell)->type == MAP && (cell)->span > 1)
#define FOR_EACH_LEAF(cell, first, row)                                                            \
    for (const Cell *cell = (first); cell < (row) + (row)->span; cell = next_cell(cell, true))     \
        if (!IS_BRANCH(cell))

extern PyType_Spec rows_spec;

static inline bool damaged(void)
{
    PyErr_SetString(PyExc_ValueError, "a record in the queue is damaged");
    return false;
}

/* While a large batch is encoded, other threads can write the one before it. */
static inline void share_gil(Rows *rows)
{
    if (rows->cells.size + rows->text_bytes + 16 * rows->array_items >= 256 << 10)
        rows->thread = PyEval_SaveThread();
}

/* It is then kept: beside a busy thread, each getting it back takes milliseconds. */
static inline void take_gil(Rows *rows)
{
    if (rows->thread)
        PyEval_RestoreThread(rows->thread);
    rows->thread = NULL;
}

/* There must be room for MAX_DIGITS bytes. */
static inline char *write_digits(char *at, const Cell *cell)
{
    if (cell->type == REAL) {
        memcpy(at, cell->digits, MAX_DIGITS);
        return at + cell->size;
    }
    return write_integer(at, cell->type, cell->number);
}

PyObject *measure(PyObject *module, PyObject *arguments);
PyObject *split(PyObject *module, PyObject *data);
Rows *rows_new(PyObject *data, int stream);
bool parse_record(Rows *rows, const Head *head, const char *body);
/* An outline keeps only the NaNs and infinities of an array. All else in it is None. */
PyObject *cell_object(const Rows *rows, const Cell *cell, bool is_outline);
PyObject *rows_jsonl(Rows *rows, PyObject *encode_row);
PyObject *rows_csv(Rows *rows, PyObject *arguments);
PyObject *rows_events(Rows *rows, PyObject *starts);
void find_digits(Rows *rows);
bool has_nonfinite(const Array *array);
void add_json_array(Buffer *out, const Array *array);
PyObject *array_object(const Array *array, bool is_outline);
PyObject *widen_singles(PyObject *module, PyObject *singles);
bool add_nonfinite(Buffer *out, const Rows *rows, const Cell *row, Buffer *path);
PyObject *describe_numbers(const Rows *rows);
void prepare_crc(void);

#pragma GCC visibility pop
