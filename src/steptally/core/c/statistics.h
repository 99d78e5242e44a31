/* What observe.c, which keeps a step's sums, shares with statistics.c, which reads arrays. */
#include "common.h"

#pragma GCC visibility push(hidden)

enum { WEIGHTED_SUM, WEIGHT, LOWEST, HIGHEST, FIELD_COUNT }; /* Of a `Moments`. */

#define EXACT_IN_A_DOUBLE 0x1p53

/* `weight` may be NULL. If no value has a weight, the fields stay NULL. */
bool array_fields(PyObject *value, PyObject *weight, PyObject **fields);
/* `weight` is a mask, or NULL. The doubles stay where they are only until Python runs. */
bool counted_floats(PyObject *value, PyObject *weight, Text *floats);

PyObject *array_moments(PyObject *module, PyObject *array);
PyObject *masked_floats(PyObject *module, PyObject *arguments);
PyObject *deviations(PyObject *module, PyObject *arguments);
PyObject *fill_buckets(PyObject *module, PyObject *arguments);

#pragma GCC visibility pop
