/* The `_nonfinite` of a JSON line, which names each null that stands for a NaN or an infinity. */
#include "writer.h"

#include <math.h>

#define MAX_SEARCHED_CELLS 4096

typedef struct {
    Buffer *out;
    const Rows *rows;
    Buffer *path; /* As JSON, without quotes, and with a "/" after each part. */
} Walk;

static void add_index(Buffer *path, size_t index)
{
    char *at = buffer_room(path, MAX_DIGITS);
    if (at)
        buffer_used(path, write_integer(at, UNSIGNED, (Number){.bits = index}));
    buffer_add_byte(path, '/');
}

static void add_entry(Walk *walk, double real)
{
    if (walk->path->has_failed)
        return;
    const char *rest = isnan(real) ? "\":\"nan\"," : real > 0 ? "\":\"inf\"," : "\":\"-inf\",";
    buffer_add_byte(walk->out, '"');
    buffer_add(walk->out, walk->path->data, walk->path->size - 1);
    buffer_add(walk->out, rest, strlen(rest));
}

static void add_array_entries(Walk *walk, const Array *array)
{
    size_t outer_size = walk->path->size;
    for (size_t index = 0; index < array->count; index++) {
        double real = array_item(array, index).real;
        if (isfinite(real))
            continue;
        size_t stride = array->count;
        for (int axis = 0; axis < array->axes; axis++) {
            stride /= axis_length(array, axis);
            add_index(walk->path, index / stride % axis_length(array, axis));
        }
        add_entry(walk, real);
        walk->path->size = outer_size;
    }
}

/* Say whether a path into `inner` may also be that of another key of its map, as with "a/0". */
static bool may_share_paths(const Rows *rows, const Cell *map, const Cell *inner)
{
    if (map->span - inner->span > MAX_SEARCHED_CELLS)
        return true;
    Text name = ITEMS(Key, rows->keys)[inner->key].name;
    FOR_EACH_INSIDE(cell, map) {
        Text other = ITEMS(Key, rows->keys)[cell->key].name;
        if (other.size > name.size && other.data[name.size] == '/' &&
            !memcmp(other.data, name.data, name.size))
            return true;
    }
    return false;
}

static bool add_entries(Walk *walk, const Cell *outer)
{
    size_t outer_size = walk->path->size, count = 0;
    FOR_EACH_INSIDE(cell, outer) {
        count++;
        if (cell->type < LIST && !is_nonfinite(cell))
            continue;
        if (outer->type == MAP) {
            const Key *key = &ITEMS(Key, walk->rows->keys)[cell->key];
            const char *quoted = walk->rows->json_names.data + key->json_start;
            buffer_add(walk->path, quoted + 1, key->json_size - strlen("\"\":"));
            buffer_add_byte(walk->path, '/');
        } else {
            add_index(walk->path, count - 1);
        }
        size_t size_before = walk->out->size;
        if (cell->type == REAL)
            add_entry(walk, cell->number.real);
        else if (cell->type == ARRAY)
            add_array_entries(walk, &cell->array);
        else if (!add_entries(walk, cell))
            return false;
        walk->path->size = outer_size;
        bool has_paths_inside = cell->type != REAL && walk->out->size > size_before;
        if (has_paths_inside && outer->type == MAP && may_share_paths(walk->rows, outer, cell))
            return false;
    }
    return true;
}

/* Put it into the row that `out` ends with. Return false to leave the row to Python, whose dict
 * keeps only one entry for a path. `path` is space to work in. */
bool add_nonfinite(Buffer *out, const Rows *rows, const Cell *row, Buffer *path)
{
    Walk walk = {out, rows, path};
    path->size = 0;
    out->size -= !out->has_failed;
    BUFFER_ADD_LITERAL(out, ",\"_nonfinite\":{");
    bool is_whole = add_entries(&walk, row) && !path->has_failed;
    out->size -= !out->has_failed;
    BUFFER_ADD_LITERAL(out, "}}");
    return is_whole;
}
