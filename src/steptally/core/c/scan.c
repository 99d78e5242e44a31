/* Log files to the sizes and steps of their records, as each sink's `scan` gives them.
 *
 * Nothing in the bytes is trusted. A scan stops at the first record that is not whole, or not as
 * steptally writes its rows, and the sink's own `scan` goes on from there. */
#include "reader.h"

#define FRAME_HEADER_BYTES 12
#define FRAME_FOOTER_BYTES 4
#define HPARAMS_WINDOW_BYTES 20

enum { VARINT = 0, FIXED64 = 1, BYTES = 2, FIXED32 = 5 };
enum { STEP_FIELD = 2, SUMMARY_FIELD = 5, ROOT_STEP_FIELD = 1000 };

/* The bytes that are still to be read. */
typedef struct {
    const char *at, *end;
} Cursor;

typedef struct {
    int64_t step, root_step;
} Steps;

typedef struct {
    int wants_root;
    char delimiter, quote;
    Py_ssize_t step_column, root_column;
} Options;

/* Move the cursor past one record and give its steps, or return false. */
typedef bool ReadRecord(Cursor *block, const Options *options, Steps *steps);

static inline size_t bytes_left(Cursor cursor)
{
    return (size_t)(cursor.end - cursor.at);
}

static inline const char *find_byte(Cursor cursor, char byte)
{
    return memchr(cursor.at, byte, bytes_left(cursor));
}

/* Move past `size` bytes if they are these. */
static inline bool skip(Cursor *cursor, const char *bytes, size_t size)
{
    bool is_there = bytes_left(*cursor) >= size && !memcmp(cursor->at, bytes, size);
    cursor->at += is_there ? size : 0;
    return is_there;
}

#define SKIP(cursor, literal) skip(cursor, literal, sizeof(literal) - 1)

static inline bool read_integer(Cursor *cursor, int64_t *value)
{
    bool is_negative = SKIP(cursor, "-");
    const char *start = cursor->at;
    uint64_t magnitude = 0;
    for (; cursor->at < cursor->end && *cursor->at >= '0' && *cursor->at <= '9'; cursor->at++)
        magnitude = magnitude * 10 + (uint64_t)(*cursor->at - '0');
    /* Up to 19 digits cannot have wrapped round. */
    if (cursor->at == start || cursor->at - start > 19 || magnitude > INT64_MAX)
        return false;
    *value = is_negative ? -(int64_t)magnitude : (int64_t)magnitude;
    return true;
}

static bool read_json_line(Cursor *block, const Options *options, Steps *steps)
{
    Cursor line = {block->at, find_byte(*block, '\n')};
    if (!line.end || !SKIP(&line, "{\"iter\":") || !read_integer(&line, &steps->step) ||
        !SKIP(&line, ",\"_time\":"))
        return false;
    block->at = line.end + 1;
    if (!options->wants_root)
        return true;
    while (line.at < line.end && *line.at != ',' && *line.at != '}')
        line.at++;
    return SKIP(&line, ",\"_root_iter\":") && read_integer(&line, &steps->root_step);
}

/* Return the first line end that is not between quotes, or NULL. */
static inline const char *find_record_end(Cursor block, char quote)
{
    bool in_quotes = false;
    for (const char *end; (end = find_byte(block, '\n')); block.at = end + 1) {
        for (const char *at = find_byte((Cursor){block.at, end}, quote); at && at < end; at++)
            in_quotes ^= *at == quote;
        if (!in_quotes)
            return end;
    }
    return NULL;
}

static inline bool read_integer_cell(Cursor record, const Options *options, Py_ssize_t column,
                                     int64_t *value)
{
    for (bool in_quotes = false; column && record.at < record.end; record.at++) {
        in_quotes ^= *record.at == options->quote;
        column -= !in_quotes && *record.at == options->delimiter;
    }
    bool is_quoted = skip(&record, &options->quote, 1);
    if (!read_integer(&record, value) || (is_quoted && !skip(&record, &options->quote, 1)))
        return false;
    SKIP(&record, "\r");
    return record.at == record.end || *record.at == options->delimiter;
}

static bool read_csv_record(Cursor *block, const Options *options, Steps *steps)
{
    Cursor record = {block->at, find_record_end(*block, options->quote)};
    if (!record.end || !read_integer_cell(record, options, options->step_column, &steps->step))
        return false;
    block->at = record.end + 1;
    return !options->wants_root ||
           read_integer_cell(record, options, options->root_column, &steps->root_step);
}

static inline bool read_varint(Cursor *cursor, uint64_t *value)
{
    *value = 0;
    for (unsigned shift = 0; shift < 64 && cursor->at < cursor->end; shift += 7) {
        unsigned char byte = (unsigned char)*cursor->at++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

/* Move past a protobuf field's value. Give a varint as `number`, and any other as `content`. */
static inline bool read_value(Cursor *message, uint64_t type, uint64_t *number, Text *content)
{
    if (type == VARINT)
        return read_varint(message, number);
    uint64_t size = type == FIXED64 ? 8 : 4;
    bool has_size =
        type == BYTES ? read_varint(message, &size) : type == FIXED64 || type == FIXED32;
    if (!has_size || size > bytes_left(*message))
        return false;
    *content = (Text){message->at, size};
    message->at += size;
    return true;
}

/* A summary of hyperparameters is no row. */
static inline bool is_hparams(Text summary)
{
    Cursor start = {summary.data, summary.data + Py_MIN(summary.size, HPARAMS_WINDOW_BYTES)};
    for (; (start.at = find_byte(start, '_')); start.at++)
        if (SKIP(&start, "_hparams_/"))
            return true;
    return false;
}

static inline bool read_event(Cursor event, const Options *options, Steps *steps)
{
    Text summary = {0};
    bool has_root = false;
    while (event.at < event.end) {
        uint64_t key, number = 0;
        Text content = {0};
        if (!read_varint(&event, &key) || !read_value(&event, key & 7, &number, &content))
            return false;
        uint64_t field = key >> 3;
        if (content.data && (field == STEP_FIELD || field == ROOT_STEP_FIELD))
            return false;
        if (field == SUMMARY_FIELD) {
            summary = content;
        } else if (field == STEP_FIELD) {
            steps->step = (int64_t)number;
        } else if (field == ROOT_STEP_FIELD) {
            steps->root_step = (int64_t)number;
            has_root = true;
        }
    }
    return summary.data && !is_hparams(summary) && (has_root || !options->wants_root);
}

/* Say whether the bytes are followed by their checksum. */
static inline bool is_intact(const char *data, size_t size)
{
    uint32_t crc = masked_crc(data, size);
    return !memcmp(data + size, &crc, sizeof crc);
}

static bool read_framed_event(Cursor *block, const Options *options, Steps *steps)
{
    uint64_t size;
    if (bytes_left(*block) < FRAME_HEADER_BYTES + FRAME_FOOTER_BYTES)
        return false;
    memcpy(&size, block->at, sizeof size);
    const char *payload = block->at + FRAME_HEADER_BYTES;
    if (size > bytes_left(*block) - FRAME_HEADER_BYTES - FRAME_FOOTER_BYTES ||
        !is_intact(block->at, sizeof size) || !is_intact(payload, size))
        return false;
    block->at = payload + size + FRAME_FOOTER_BYTES;
    return read_event((Cursor){payload, payload + size}, options, steps);
}

static inline PyObject *scan(PyObject *bytes, const Options *options, ReadRecord *read_record)
{
    const char *start = PyBytes_AsString(bytes);
    Cursor block = {start, start + PyBytes_Size(bytes)};
    Buffer sizes = buffer_for_python(0, NULL), steps = buffer_for_python(0, NULL);
    Buffer root_steps = buffer_for_python(0, NULL);
    for (Steps found = {0}; read_record(&block, options, &found); found = (Steps){0}) {
        int64_t size = block.at - start;
        start = block.at;
        buffer_add(&sizes, &size, sizeof size);
        buffer_add(&steps, &found.step, sizeof found.step);
        if (options->wants_root)
            buffer_add(&root_steps, &found.root_step, sizeof found.root_step);
    }
    return Py_BuildValue("NNN", buffer_finish(&sizes, true), buffer_finish(&steps, true),
                         buffer_finish(&root_steps, true));
}

PyObject *scan_jsonl(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *block;
    Options options = {0};
    if (!PyArg_ParseTuple(arguments, "pS", &options.wants_root, &block))
        return NULL;
    return scan(block, &options, read_json_line);
}

PyObject *scan_csv(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *block;
    Options options = {0};
    if (!PyArg_ParseTuple(arguments, "ccnnpS", &options.delimiter, &options.quote,
                          &options.step_column, &options.root_column, &options.wants_root, &block))
        return NULL;
    return scan(block, &options, read_csv_record);
}

PyObject *scan_events(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *block;
    Options options = {0};
    if (!PyArg_ParseTuple(arguments, "pS", &options.wants_root, &block))
        return NULL;
    return scan(block, &options, read_framed_event);
}

/* Move past the next `/total"` or `/per_second"`, and give what is between it and a quote. */
static inline bool read_counter_name(Cursor *line, Text *name)
{
    const char *start = line->at;
    for (const char *slash; (slash = find_byte(*line, '/'));) {
        line->at = slash + 1;
        if (SKIP(line, "total\"") || SKIP(line, "per_second\"")) {
            const char *first = slash;
            while (first > start && first[-1] != '"')
                first--;
            *name = (Text){first, (size_t)(slash - first)};
            return true;
        }
    }
    return false;
}

static bool note_counter(PyObject *starts, Text name, Py_ssize_t line_start)
{
    PyObject *key = PyBytes_FromStringAndSize(name.data, (Py_ssize_t)name.size);
    PyObject *value = key ? PyLong_FromSsize_t(line_start) : NULL;
    bool is_noted = value && PyDict_SetItem(starts, key, value) == 0;
    Py_XDECREF(key);
    Py_XDECREF(value);
    return is_noted;
}

PyObject *last_counts(PyObject *Py_UNUSED(module), PyObject *bytes)
{
    const char *first = PyBytes_AsString(bytes);
    PyObject *starts = first ? PyDict_New() : NULL;
    if (!starts)
        return NULL;
    Cursor block = {first, first + PyBytes_Size(bytes)};
    for (const char *end; (end = find_byte(block, '\n')); block.at = end + 1) {
        Cursor line = {block.at, end};
        for (Text name, previous = {0}; read_counter_name(&line, &name); previous = name) {
            bool is_pair = previous.data && previous.size == name.size &&
                           !memcmp(previous.data, name.data, name.size);
            if (is_pair && !note_counter(starts, name, block.at - first)) {
                Py_DECREF(starts);
                return NULL;
            }
        }
    }
    return starts;
}
