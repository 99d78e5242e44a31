/* Cells to framed Event messages, byte for byte as the sinks in formats/events/ write them. */
#include "writer.h"

#define CASTAGNOLI 0x82F63B78u
#define WALL_TIME_TAG "\x09"
#define STEP_TAG "\x10"
#define SUMMARY_TAG "\x2a"
#define ROOT_STEP_TAG "\xc0\x3e"
#define FRAME_HEADER_BYTES 12
#define MAX_OVERHEAD_BYTES 64 /* The frame, and all of an event but its summary. */

#define WRITE(at, value) copy_bytes(at, (const char *)&(value), sizeof(value))
#define WRITE_TAG(at, tag) copy_bytes(at, tag, sizeof(tag) - 1)

static uint32_t crc_table[256];

static uint32_t crc_by_table(uint32_t crc, const char *data, size_t size)
{
    while (size--)
        crc = crc_table[(crc ^ (unsigned char)*data++) & 255] ^ crc >> 8;
    return crc;
}

static uint32_t (*update_crc)(uint32_t, const char *, size_t) = crc_by_table;

#if defined(__x86_64__) && !defined(STEPTALLY_PORTABLE)
#define HAS_CRC_INSTRUCTION __builtin_cpu_supports("sse4.2")

__attribute__((target("sse4.2"))) static uint32_t crc_by_cpu(uint32_t crc, const char *data,
                                                             size_t size)
{
    for (uint64_t word; size >= 8; data += 8, size -= 8) {
        memcpy(&word, data, 8);
        crc = (uint32_t)__builtin_ia32_crc32di(crc, word);
    }
    while (size--)
        crc = __builtin_ia32_crc32qi(crc, (unsigned char)*data++);
    return crc;
}
#endif

void prepare_crc(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc & 1 ? crc >> 1 ^ CASTAGNOLI : crc >> 1;
        crc_table[byte] = crc;
    }
#ifdef HAS_CRC_INSTRUCTION
    if (HAS_CRC_INSTRUCTION)
        update_crc = crc_by_cpu;
#endif
}

uint32_t masked_crc(const void *data, size_t size)
{
    uint32_t crc = ~update_crc(UINT32_MAX, data, size);
    return (crc >> 15 | crc << 17) + 0xA282EAD8u;
}

static inline char *write_varint(char *at, uint64_t value)
{
    for (; value > 0x7f; value >>= 7)
        *at++ = (char)(value | 0x80);
    *at++ = (char)value;
    return at;
}

static inline bool is_scalar(const Cell *cell)
{
    return cell->type >= BOOLEAN && cell->type <= REAL;
}

static inline float to_float(const Cell *cell)
{
    /* By way of a double, as Python rounds. */
    double number = cell->type == REAL       ? cell->number.real
                    : cell->type == SIGNED   ? (double)cell->number.whole
                    : cell->type == UNSIGNED ? (double)cell->number.bits
                                             : cell->number.bits != 0;
    return (float)number;
}

static void add_event(Buffer *out, const Cell *row, const Key *keys, const Text *starts)
{
    const Cell *step = row + 1, *time = row + 2, *root_step = row->size == 3 ? row + 3 : NULL;
    const Cell *first_value = row + 1 + row->size;
    size_t summary_size = 0;
    FOR_EACH_LEAF(cell, first_value, row) {
        summary_size += is_scalar(cell) ? starts[keys[cell->key].leaf].size + sizeof(float) : 0;
    }
    char *frame = summary_size ? buffer_room(out, summary_size + MAX_OVERHEAD_BYTES) : NULL;
    if (!frame)
        return;
    claim_ahead(frame, summary_size + MAX_OVERHEAD_BYTES);
    char *payload = frame + FRAME_HEADER_BYTES, *at = WRITE_TAG(payload, WALL_TIME_TAG);
    at = WRITE(at, time->number.real);
    at = write_varint(WRITE_TAG(at, STEP_TAG), step->number.bits);
    at = write_varint(WRITE_TAG(at, SUMMARY_TAG), summary_size);
    FOR_EACH_LEAF(cell, first_value, row) {
        if (is_scalar(cell)) {
            Text start = starts[keys[cell->key].leaf];
            float number = to_float(cell);
            at = WRITE(copy_bytes(at, start.data, start.size), number);
        }
    }
    if (root_step)
        at = write_varint(WRITE_TAG(at, ROOT_STEP_TAG), root_step->number.bits);

    uint64_t length = (uint64_t)(at - payload);
    uint32_t length_crc = masked_crc(&length, sizeof length);
    uint32_t payload_crc = masked_crc(payload, length);
    WRITE(WRITE(frame, length), length_crc);
    buffer_used(out, WRITE(at, payload_crc));
}

PyObject *rows_events(Rows *rows, PyObject *list)
{
    size_t count = COUNT(uint32_t, rows->leaves);
    Text *starts = PyMem_Calloc(count, sizeof *starts);
    if (!starts)
        return PyErr_NoMemory();
    bool is_whole = true;
    for (size_t leaf = 0; is_whole && leaf < count; leaf++) {
        PyObject *start = PyList_GetItem(list, (Py_ssize_t)leaf);
        is_whole = start && (starts[leaf].data = PyBytes_AsString(start));
        starts[leaf].size = is_whole ? (size_t)PyBytes_Size(start) : 0;
    }
    Buffer out = buffer_for_python(rows->cells.size, &rows->thread);
    share_gil(rows);
    FOR_EACH_ROW(row, rows) {
        if (is_whole)
            add_event(&out, row, ITEMS(Key, rows->keys), starts);
    }
    take_gil(rows);
    PyMem_Free(starts);
    return buffer_finish(&out, is_whole);
}
