/* The reader's side: scan.c finds a log file's steps and totals, and transpose.c its columns. */
#include "common.h"

#pragma GCC visibility push(hidden)

PyObject *scan_jsonl(PyObject *module, PyObject *arguments);
PyObject *scan_csv(PyObject *module, PyObject *arguments);
PyObject *scan_events(PyObject *module, PyObject *arguments);
PyObject *last_counts(PyObject *module, PyObject *block);
PyObject *csv_held_keys(PyObject *module, PyObject *arguments); /* These two are in widen.c. */
PyObject *csv_widened(PyObject *module, PyObject *arguments);
PyObject *transpose(PyObject *module, PyObject *arguments);

#pragma GCC visibility pop
