/* The arithmetic on observed arrays, bit for bit as storage/aggregates/ does it with numpy. */
#include "statistics.h"

#include <math.h>

#if defined(__SSE2__) && !defined(STEPTALLY_PORTABLE)
#include <emmintrin.h>
#define HAS_SSE2
#endif

#ifdef __clang__
#pragma STDC FP_CONTRACT OFF /* A fused multiply and add would round otherwise than numpy. */
#endif

#define PART_VALUES (1 << 15)
#define LANES 8

typedef struct {
    Py_buffer view;
    Layout layout;
    size_t count;
} Array;

static double gathered[PART_VALUES]; /* Used only with the GIL, and while no Python runs. */

static bool take_array(PyObject *given, Array *array)
{
    char code;
    if (!view_numbers(given, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT, &array->view, &code,
                      &array->layout))
        return false;
    array->count = (size_t)array->view.len / array->layout.size;
    if (array->view.ndim && array->count <= PART_VALUES)
        return true;
    PyBuffer_Release(&array->view);
    return false;
}

static bool is_same_shape(const Py_buffer *one, const Py_buffer *other)
{
    return one->ndim == other->ndim &&
           !memcmp(one->shape, other->shape, (size_t)one->ndim * sizeof *one->shape);
}

static inline double real_at(const void *data, Layout layout, size_t index)
{
    Number number = read_raw(layout, (const char *)data + index * layout.size);
    return layout.type == REAL      ? number.real
           : layout.type == SIGNED  ? (double)number.whole
           : layout.type == BOOLEAN ? number.bits != 0
                                    : (double)number.bits;
}

/* Inlined, so that each usual layout gets a loop of its own. A mask is no pattern that the
 * processor could guess, so every value is stored, and a hidden one is then overwritten. */
__attribute__((always_inline)) static inline size_t gather_as(Layout layout, const void *data,
                                                              size_t count, const uint8_t *mask)
{
    if (!mask) {
        for (size_t index = 0; index < count; index++)
            gathered[index] = real_at(data, layout, index);
        return count;
    }
    size_t kept = 0;
#pragma GCC unroll 8
    for (size_t index = 0; index < count; index++) {
        gathered[kept] = real_at(data, layout, index);
        kept += mask[index] != 0;
    }
    return kept;
}

/* Return the values that count as doubles. `mask` may be NULL. */
static const double *gather(const Array *values, const uint8_t *mask, size_t *count)
{
    Layout layout = values->layout;
    const void *data = values->view.buf;
    bool is_double = layout.type == REAL && layout.size == sizeof(double);
    *count = values->count;
    if (is_double && !mask && (uintptr_t)data % sizeof(double) == 0)
        return data;
    if (is_double)
        *count = gather_as((Layout){REAL, sizeof(double)}, data, *count, mask);
    else if (layout.type == REAL && layout.size == sizeof(float))
        *count = gather_as((Layout){REAL, sizeof(float)}, data, *count, mask);
    else if (layout.type == SIGNED && layout.size == sizeof(int64_t))
        *count = gather_as((Layout){SIGNED, sizeof(int64_t)}, data, *count, mask);
    else
        *count = gather_as(layout, data, *count, mask);
    return gathered;
}

/* Sums are kept in lanes, so that no addition waits for the one before. */

typedef double Two __attribute__((vector_size(2 * sizeof(double))));

typedef union {
    Two twos[LANES / 2];
    double each[LANES];
} Lanes;

static inline Two two_at(const double *values)
{
    return (Two){values[0], values[1]};
}

static inline Two lower(Two one, Two other)
{
#ifdef HAS_SSE2
    return _mm_min_pd(one, other);
#else
    return (Two){Py_MIN(one[0], other[0]), Py_MIN(one[1], other[1])};
#endif
}

static inline Two higher(Two one, Two other)
{
#ifdef HAS_SSE2
    return _mm_max_pd(one, other);
#else
    return (Two){Py_MAX(one[0], other[0]), Py_MAX(one[1], other[1])};
#endif
}

static double sum_of_lanes(Lanes sums)
{
    double sum = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        sum += sums.each[lane];
    return sum;
}

static void sum_up(const double *values, size_t count, double *found)
{
    Lanes sums = {0}, lows, highs;
    for (size_t lane = 0; lane < LANES; lane++) {
        lows.each[lane] = INFINITY;
        highs.each[lane] = -INFINITY;
    }
    size_t index = 0;
    for (; index + LANES <= count; index += LANES)
        for (size_t at = 0; at < LANES / 2; at++) {
            Two two = two_at(values + index + 2 * at);
            sums.twos[at] += two;
            lows.twos[at] = lower(lows.twos[at], two);
            highs.twos[at] = higher(highs.twos[at], two);
        }
    for (size_t lane = 0; lane < LANES; lane++) {
        found[LOWEST] = Py_MIN(found[LOWEST], lows.each[lane]);
        found[HIGHEST] = Py_MAX(found[HIGHEST], highs.each[lane]);
    }
    for (; index < count; index++) {
        sums.each[index % LANES] += values[index];
        found[LOWEST] = Py_MIN(found[LOWEST], values[index]);
        found[HIGHEST] = Py_MAX(found[HIGHEST], values[index]);
    }
    found[WEIGHTED_SUM] = sum_of_lanes(sums);
    found[WEIGHT] = (double)count;
}

static bool sum_up_weighted(const Array *values, const Array *weights, double *restrict found)
{
    for (size_t index = 0; index < values->count; index++) {
        double value = real_at(values->view.buf, values->layout, index);
        double weight = real_at(weights->view.buf, weights->layout, index);
        if (weight == 0)
            continue;
        if (weight < 0)
            return false;
        found[WEIGHTED_SUM] += value * weight;
        found[WEIGHT] += weight;
        found[LOWEST] = Py_MIN(found[LOWEST], value);
        found[HIGHEST] = Py_MAX(found[HIGHEST], value);
    }
    return true;
}

/* NaN, infinities and integers that a double would round are left to numpy. */
static bool find_moments(const Array *values, const Array *weights, double *found)
{
    if (weights && !is_same_shape(&values->view, &weights->view))
        return false;
    if (!weights || weights->layout.type == BOOLEAN) {
        size_t count;
        const double *counted = gather(values, weights ? weights->view.buf : NULL, &count);
        sum_up(counted, count, found);
    } else if (!sum_up_weighted(values, weights, found)) {
        return false;
    }
    return isfinite(found[WEIGHTED_SUM]) && found[WEIGHT] < EXACT_IN_A_DOUBLE &&
           (values->layout.type == REAL ||
            (-EXACT_IN_A_DOUBLE < found[LOWEST] && found[HIGHEST] < EXACT_IN_A_DOUBLE));
}

bool array_fields(PyObject *value, PyObject *weight, PyObject **fields)
{
    Array values, weights;
    double found[FIELD_COUNT] = {[LOWEST] = INFINITY, [HIGHEST] = -INFINITY};
    if (!take_array(value, &values))
        return false;
    bool has_weights = weight && take_array(weight, &weights);
    bool is_summed =
        (has_weights || !weight) && find_moments(&values, has_weights ? &weights : NULL, found);
    PyBuffer_Release(&values.view);
    if (has_weights)
        PyBuffer_Release(&weights.view);
    for (int field = 0; is_summed && found[WEIGHT] > 0 && field < FIELD_COUNT; field++) {
        bool is_whole = field == WEIGHT ? found[WEIGHT] == floor(found[WEIGHT])
                                        : field != WEIGHTED_SUM && values.layout.type != REAL;
        double real = found[field] + 0.0; /* That makes -0.0 zero. */
        fields[field] = is_whole ? PyLong_FromDouble(real) : PyFloat_FromDouble(real);
    }
    return is_summed;
}

PyObject *array_moments(PyObject *module, PyObject *array)
{
    (void)module;
    PyObject *fields[FIELD_COUNT] = {0};
    if (!array_fields(array, NULL, fields) || !(fields[WEIGHT] || PyErr_Occurred()))
        return Py_NewRef(Py_None);
    return Py_BuildValue("NNNN", fields[0], fields[1], fields[2], fields[3]);
}

bool counted_floats(PyObject *value, PyObject *weight, Text *floats)
{
    Array values, mask;
    if (!take_array(value, &values))
        return false;
    bool has_mask = weight && take_array(weight, &mask);
    bool is_taken =
        values.layout.type == REAL &&
        (has_mask ? mask.layout.type == BOOLEAN && is_same_shape(&values.view, &mask.view)
                  : !weight);
    if (is_taken) {
        size_t count;
        floats->data = (const char *)gather(&values, has_mask ? mask.view.buf : NULL, &count);
        floats->size = count * sizeof(double);
    }
    PyBuffer_Release(&values.view);
    if (has_mask)
        PyBuffer_Release(&mask.view);
    return is_taken;
}

PyObject *masked_floats(PyObject *module, PyObject *arguments)
{
    (void)module;
    PyObject *values, *mask;
    Text floats;
    if (!PyArg_ParseTuple(arguments, "OO", &values, &mask))
        return NULL;
    return counted_floats(values, mask, &floats)
               ? PyBytes_FromStringAndSize(floats.data, (Py_ssize_t)floats.size)
               : Py_NewRef(Py_None);
}

static inline double sum_of_gaps(const double *values, size_t count, double origin, double mean,
                                 bool are_squared)
{
    Lanes sums = {0};
    size_t index = 0;
    for (; index + LANES <= count; index += LANES)
        for (size_t at = 0; at < LANES / 2; at++) {
            Two gaps = two_at(values + index + 2 * at) - origin - mean;
            sums.twos[at] += are_squared ? gaps * gaps : gaps;
        }
    for (; index < count; index++) {
        double gap = values[index] - origin - mean;
        sums.each[index % LANES] += are_squared ? gap * gap : gap;
    }
    return sum_of_lanes(sums);
}

PyObject *deviations(PyObject *module, PyObject *arguments)
{
    (void)module;
    PyObject *given;
    double origin;
    Array array;
    if (!PyArg_ParseTuple(arguments, "Od", &given, &origin))
        return NULL;
    if (!take_array(given, &array))
        return Py_NewRef(Py_None);
    size_t count;
    const double *values = gather(&array, NULL, &count);
    double mean = sum_of_gaps(values, count, origin, 0, false) / (double)count;
    double squares = sum_of_gaps(values, count, origin, mean, true);
    PyBuffer_Release(&array.view);
    return Py_BuildValue("dd", mean, squares);
}
