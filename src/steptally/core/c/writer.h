/* The writer's side: batch.c -> parse.c, digits.c -> rows.c -> text.c, events.c; and arrays.c */
#include "common.h"

#pragma GCC visibility push(hidden)

#define NO_KEY UINT32_MAX
#define MAX_DIGITS 24

/* A value. Those inside a list or a map follow it. A row is a map that begins with its stamps. */
typedef struct {
    uint8_t type;
    uint32_t key;
    uint32_t span; /* How many cells it is, with those inside it. */
    uint32_t size;
    union {
        const char *text;
        char digits[MAX_DIGITS]; /* A float's. */
    };
    Number number;
} Cell;

typedef struct {
    Text name;
    uint32_t parent;
    uint32_t next; /* The key that followed it last time, which is the first guess. */
    uint32_t leaf; /* Its place in `keys()`, once it has had a value of its own. */
    uint32_t json_start, json_size;
} Key;

typedef struct {
    PyObject_HEAD
    Py_buffer data;       /* The records, which the texts point into. */
    PyObject *key_lookup; /* From a parent and a name to an index in `keys`. */
    PyObject *flat_keys;  /* Made when first asked for: each sink asks. */
    Buffer cells, keys, leaves;
    uint32_t last_key;
    long long highest_step;
    double latest_time;
    size_t first_nonfinite; /* A cell's index. 0 is a row's own, and so means none. */
    size_t text_bytes;
    PyThreadState *thread; /* Set while an encoder works without the GIL. */
    int stream;
    bool has_digits;
} Rows;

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
    if (rows->cells.size + rows->text_bytes >= 256 << 10)
        rows->thread = PyEval_SaveThread();
}

/* It is then kept: beside a busy thread, each getting it back takes milliseconds. */
static inline void take_gil(Rows *rows)
{
    if (rows->thread)
        PyEval_RestoreThread(rows->thread);
    rows->thread = NULL;
}

/* Say whether to leave a float's digits to orjson. */
static inline bool is_rare(double real)
{
    double size = __builtin_fabs(real);
    return !(size >= 1e-4 && size < 1e15) && (Number){.real = real}.bits;
}

/* There must be room for MAX_DIGITS bytes. */
static inline char *write_digits(char *at, const Cell *cell)
{
    if (cell->type == REAL) {
        memcpy(at, cell->digits, MAX_DIGITS);
        return at + cell->size;
    }
    bool is_negative = cell->type == SIGNED && cell->number.whole < 0;
    uint64_t rest = is_negative ? 0 - cell->number.bits : cell->number.bits;
    char digits[MAX_DIGITS], *end = digits + sizeof digits, *start = end;
    do
        *--start = (char)('0' + rest % 10);
    while (rest /= 10);
    if (is_negative)
        *--start = '-';
    return copy_bytes(at, start, (size_t)(end - start));
}

PyObject *measure(PyObject *module, PyObject *arguments);
PyObject *split(PyObject *module, PyObject *data);
Rows *rows_new(PyObject *data, int stream);
bool parse_record(Rows *rows, const Head *head, const char *body);
PyObject *cell_object(const Rows *rows, const Cell *cell);
PyObject *rows_jsonl(Rows *rows, PyObject *encode_row);
PyObject *rows_csv(Rows *rows, PyObject *arguments);
PyObject *rows_events(Rows *rows, PyObject *starts);
bool find_digits(Rows *rows);
bool spell_usual(Cell *cell, const Cell *end); /* False if some are rare: their size is 0. */
PyObject *array_as_json(PyObject *module, PyObject *array);
void prepare_digits(void);
void prepare_crc(void);

#pragma GCC visibility pop
