/* Which keys of a batch had only finite numbers, and what the others did. ../../alerts/keys.py has
 * the meaning, and ../../writer/decoding.py does the same for rows that the C has not parsed. */
#include "writer.h"

#define NUMBER_TYPES (1u << SIGNED | 1u << UNSIGNED | 1u << REAL)

typedef struct {
    const Cell *row, *cell;
} Sighting;

typedef struct {
    Sighting first, turned, streak;
    bool was_finite;
    long long streak_steps, last_step;
} Track;

/* A row begins with its step, its time and, in a stream, the run's step. */
enum { STEP_CELL = 1, TIME_CELL, ROOT_STEP_CELL };

static void note_number(Track *track, const Cell *row, const Cell *cell)
{
    if (!is_nonfinite(cell)) {
        track->was_finite = true;
        track->streak_steps = 0;
        return;
    }
    long long step = row[STEP_CELL].number.whole;
    if (!track->streak_steps)
        track->streak = (Sighting){row, cell};
    track->streak_steps += !track->streak_steps || step != track->last_step;
    track->last_step = step;
    if (!track->first.row)
        track->first = (Sighting){row, cell};
    if (track->was_finite && !track->turned.row)
        track->turned = (Sighting){row, cell};
}

/* Return a track for each leaf, to be freed, or NULL with an exception set. */
static Track *follow_keys(const Rows *rows)
{
    Track *tracks = PyMem_Calloc(COUNT(uint32_t, rows->leaves), sizeof *tracks);
    if (!tracks)
        return (Track *)(void *)PyErr_NoMemory();
    FOR_EACH_ROW(row, rows) {
        FOR_EACH_LEAF(cell, row + 1 + row->size, row) {
            if (1u << cell->type & NUMBER_TYPES)
                note_number(&tracks[ITEMS(Key, rows->keys)[cell->key].leaf], row, cell);
        }
    }
    return tracks;
}

static PyObject *sighting_object(Sighting seen)
{
    if (!seen.row)
        return Py_NewRef(Py_None);
    double real = seen.cell->number.real;
    const char *spelling = __builtin_isnan(real) ? "nan" : real > 0 ? "inf" : "-inf";
    bool has_root_step = seen.row->size == ROOT_STEP_CELL; /* Its size counts its stamps. */
    const Cell *root_step = &seen.row[has_root_step ? ROOT_STEP_CELL : STEP_CELL];
    return Py_BuildValue("(LLds)", (long long)seen.row[STEP_CELL].number.whole,
                         (long long)root_step->number.whole, seen.row[TIME_CELL].number.real,
                         spelling);
}

static bool add_track(PyObject *list, PyObject *name, const Track *track)
{
    PyObject *first = sighting_object(track->first);
    PyObject *turned = first ? sighting_object(track->turned) : NULL;
    Sighting start = track->streak_steps ? track->streak : (Sighting){0};
    PyObject *streak = turned ? sighting_object(start) : NULL;
    PyObject *item = NULL;
    if (streak)
        item =
            Py_BuildValue("(OOOOOLL)", name, first, turned, track->was_finite ? Py_True : Py_False,
                          streak, track->streak_steps, start.row ? track->last_step : 0);
    bool is_added = item && PyList_Append(list, item) == 0;
    Py_XDECREF(first);
    Py_XDECREF(turned);
    Py_XDECREF(streak);
    Py_XDECREF(item);
    return is_added;
}

/* `flat_keys` must have been made. The cells are walked only if one of them is not finite. */
PyObject *describe_numbers(const Rows *rows)
{
    Track *tracks = rows->first_nonfinite ? follow_keys(rows) : NULL;
    if (rows->first_nonfinite && !tracks)
        return NULL;
    PyObject *finite = PyList_New(0);
    PyObject *others = finite ? PyList_New(0) : NULL;
    bool is_whole = others != NULL;
    for (size_t leaf = 0; is_whole && leaf < COUNT(uint32_t, rows->leaves); leaf++) {
        const Key *key = &ITEMS(Key, rows->keys)[ITEMS(uint32_t, rows->leaves)[leaf]];
        PyObject *name = PyList_GetItem(rows->flat_keys, (Py_ssize_t)leaf);
        if (!name)
            is_whole = false;
        else if (tracks && tracks[leaf].first.row)
            is_whole = add_track(others, name, &tracks[leaf]);
        else if (key->types & NUMBER_TYPES)
            is_whole = PyList_Append(finite, name) == 0;
    }
    PyObject *both = is_whole ? PyTuple_Pack(2, finite, others) : NULL;
    Py_XDECREF(finite);
    Py_XDECREF(others);
    PyMem_Free(tracks);
    return both;
}
