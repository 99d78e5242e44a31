/* `log_batch` for arrays of numbers. Its records are those of storage/values/log_batch.py: runs of
 * columns, and then the last row by itself, for `get_last`. */
#include "shortcuts.h"

#define RECORD_BYTES ((size_t)512 << 10) /* What one record may come to as rows. */
#define STEPS_ENTRY "\xa4iter\xa1q"

typedef struct {
    PyObject *key; /* NULL for the steps. */
    Py_buffer view;
    Layout layout;
    char code;
} Column;

typedef struct {
    Column *columns;
    Py_ssize_t count, rows;
    int64_t one_step, highest_step;
    Buffer codes; /* The records' map. */
} Table;

static Number number_at(const Column *column, Py_ssize_t row)
{
    return read_raw(column->layout, (const char *)column->view.buf + row * column->view.strides[0]);
}

static bool add_column(Table *table, PyObject *key, PyObject *array)
{
    Column *column = &table->columns[table->count];
    if (!view_numbers(array, PyBUF_RECORDS_RO, &column->view, &column->code, &column->layout))
        return false;
    column->key = Py_XNewRef(key);
    const Py_buffer *view = &column->view;
    if (!table->count++ && view->ndim == 1)
        table->rows = view->shape[0];
    return view->ndim == 1 && view->shape[0] == table->rows;
}

static bool add_steps(Table *table, PyObject *steps)
{
    static Py_ssize_t no_stride = 0;
    Column *column = &table->columns[table->count];
    Type type;
    Number number;
    if (read_number(steps, &type, &number)) {
        table->one_step = table->highest_step = number.whole;
        column->view = (Py_buffer){.buf = &table->one_step, .itemsize = 8, .strides = &no_stride};
        table->count++;
        return type == SIGNED && number.whole > -MAX_STEP && layout_of('q', &column->layout);
    }
    if (!add_column(table, NULL, steps) || column->code != 'q')
        return false;
    table->highest_step = INT64_MIN;
    for (Py_ssize_t row = 0; row < table->rows; row++) {
        int64_t step = number_at(column, row).whole;
        table->highest_step = Py_MAX(table->highest_step, step);
        if (step <= -MAX_STEP)
            return false;
    }
    return true;
}

static bool read_table(Table *table, PyObject *columns, Py_ssize_t width, PyObject *steps,
                       size_t max_bytes)
{
    PyObject *key, *array;
    for (Py_ssize_t position = 0; table->count < width;)
        if (!PyDict_Next(columns, &position, &key, &array) || !add_column(table, key, array))
            return false;
    /* Python judges a batch that comes anywhere near the limit. */
    if (!table->rows || (size_t)table->rows > max_bytes / 2 / sizeof(Number) / (size_t)(width + 1))
        return false;
    return steps == Py_None || add_steps(table, steps);
}

/* Pack the records' map, and into `scratch` the last row. */
static bool pack_table(Table *table, Py_ssize_t width, Text prefix)
{
    Buffer *codes = &table->codes, *last = &empty_scratch()->bytes;
    bool is_whole = pack_map_size(codes, table->count) && pack_map_size(last, width);
    for (const Column *column = table->columns; is_whole && column < table->columns + width;
         column++) {
        is_whole = pack_key(codes, column->key, prefix, true) &&
                   pack_key(last, column->key, prefix, true) &&
                   pack_number(last, column->layout.type, number_at(column, table->rows - 1));
        buffer_add_byte(codes, FIX_TEXT | 1);
        buffer_add_byte(codes, column->code);
    }
    if (table->count > width)
        BUFFER_ADD_LITERAL(codes, STEPS_ENTRY);
    return is_whole && !codes->has_failed;
}

static void write_columns(Queue *queue, const Table *table, const Head *head, Py_ssize_t first)
{
    queue_write(queue, head, sizeof *head);
    queue_write(queue, table->codes.data, table->codes.size);
    for (const Column *column = table->columns; column < table->columns + table->count; column++) {
        Py_ssize_t rows = head->rows;
        Py_buffer piece = column->view;
        piece.buf = (char *)piece.buf + first * piece.strides[0];
        piece.len = rows * piece.itemsize;
        piece.ndim = 1;
        piece.shape = &rows;
        queue_write_array(queue, &piece);
    }
}

static Result write_table(Appender *self, const Table *table, const Column *steps)
{
    Queue *queue = self->queue;
    size_t row_bytes = 0, rows = (size_t)table->rows - 1,
           overhead = sizeof(Head) + table->codes.size;
    for (const Column *column = table->columns; column < table->columns + table->count; column++)
        row_bytes += column->layout.size;
    size_t most_rows =
        Py_MAX(RECORD_BYTES / Py_MAX(sizeof(Head) + scratch->bytes.size, MIN_ROW_WEIGHT), 1);
    size_t records = (rows + most_rows - 1) / most_rows;
    size_t size = records * overhead + rows * row_bytes + sizeof(Head) + scratch->bytes.size;

    Head head = {
        .kind = KIND_COLUMNS, .map_size = (uint32_t)table->codes.size, .time = unix_time()};
    int64_t counter = self->iter;
    if (queue->refusal || has_pending(self) || scratch->bytes.size > row_limit(self) ||
        size > (size_t)queue->max_row_bytes / 2 ||
        !stamp(self, &head, steps ? &table->highest_step : NULL, steps ? 0 : table->rows,
               &counter) ||
        queue_room(queue, size, false) != ACCEPTED)
        return PASSED_ON;
    for (size_t first = 0; first < rows; first += head.rows) {
        head.rows = (uint32_t)Py_MIN(most_rows, rows - first);
        head.size = (uint32_t)(overhead + head.rows * row_bytes);
        head.step = self->iter + (steps ? 0 : (int64_t)first);
        write_columns(queue, table, &head, (Py_ssize_t)first);
    }
    /* The last row publishes them all. It has passed every check above. */
    queue->rows += rows;
    int64_t last_step = steps ? number_at(steps, table->rows - 1).whole : counter - 1;
    self->iter = counter;
    if (steps)
        end_step(self, table->highest_step);
    return write_row(self, &last_step, NULL, head.time, false);
}

static Result try_log_batch(Appender *self, PyObject *columns, PyObject *steps)
{
    Py_ssize_t width = PyDict_CheckExact(columns) ? PyDict_Size(columns) : 0;
    Table table = {.columns = width ? PyMem_Calloc((size_t)width + 1, sizeof(Column)) : NULL};
    if (!table.columns)
        return PASSED_ON;
    Prefix prefix;
    Result result = read_prefix(self, &prefix) ? PASSED_ON : RAISED;
    if (result == PASSED_ON &&
        read_table(&table, columns, width, steps, (size_t)self->queue->max_row_bytes) &&
        pack_table(&table, width, prefix.text))
        result = write_table(self, &table, table.count > width ? &table.columns[width] : NULL);
    for (Column *column = table.columns; column < table.columns + table.count; column++) {
        PyBuffer_Release(&column->view);
        Py_XDECREF(column->key);
    }
    PyMem_Free(table.columns);
    PyMem_Free(table.codes.data);
    Py_XDECREF(prefix.string);
    return result;
}

PyObject *shortcut_log_batch(Appender *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *names)
{
    PyObject *steps;
    bool is_plain = read_option(args, count, names, "steps", &steps);
    Result result = is_plain ? try_log_batch(self, args[0], steps) : PASSED_ON;
    return finish(self, result, "log_batch", args, count, names);
}
