/* The buckets of a `Sketch`, in storage/aggregates/tally.py. A float's first bits are its bucket's
 * address, so nothing is sorted: its sign and exponent choose a page, and seven more a place. */
#include "statistics.h"

#include <math.h>

#define PAGES 4096
#define PAGE_BUCKETS 128

typedef struct {
    double low, high;
    int64_t count;
} Bucket;

__attribute__((noinline)) static Bucket *new_page(void)
{
    Bucket *page = PyMem_Malloc(PAGE_BUCKETS * sizeof *page);
    for (size_t place = 0; page && place < PAGE_BUCKETS; place++)
        page[place] = (Bucket){INFINITY, -INFINITY, 0};
    return page;
}

/* Return false at a NaN, or without memory. Either way numpy has its turn. */
static inline bool add_bucket(Bucket **pages, Bucket added)
{
    uint64_t bits = (Number){.real = added.low}.bits;
    Bucket **page = &pages[bits >> 52];
    if (isnan(added.high) || (!*page && !(*page = new_page())))
        return false;
    Bucket *bucket = *page + (bits >> 45) % PAGE_BUCKETS;
    bucket->low = bucket->low < added.low ? bucket->low : added.low;
    bucket->high = bucket->high > added.high ? bucket->high : added.high;
    bucket->count += added.count;
    return true;
}

static bool add_all(Bucket **pages, Text buckets, Text values)
{
    for (size_t index = 0; index < COUNT(Bucket, buckets); index++) {
        Bucket bucket;
        memcpy(&bucket, buckets.data + index * sizeof bucket, sizeof bucket);
        if (!add_bucket(pages, bucket))
            return false;
    }
    for (size_t index = 0; index < COUNT(double, values); index++) {
        double value;
        memcpy(&value, values.data + index * sizeof value, sizeof value);
        value += 0.0; /* -0.0 has other bits. */
        if (!add_bucket(pages, (Bucket){value, value, 1}))
            return false;
    }
    return true;
}

static void list_in_order(Bucket *const *pages, Buffer *out)
{
    for (size_t rank = 0; rank < PAGES; rank++) {
        bool is_negative = rank < PAGES / 2; /* Then higher bits are a lower number. */
        const Bucket *page = pages[is_negative ? PAGES - 1 - rank : rank - PAGES / 2];
        char *at = page ? buffer_room(out, PAGE_BUCKETS * sizeof *page) : NULL;
        if (!at)
            continue;
        for (size_t place = 0; place < PAGE_BUCKETS; place++) {
            const Bucket *bucket = &page[is_negative ? PAGE_BUCKETS - 1 - place : place];
            memcpy(at, bucket, sizeof *bucket);
            at += bucket->count ? sizeof *bucket : 0;
        }
        buffer_used(out, at);
    }
}

PyObject *fill_buckets(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *buckets;
    Py_ssize_t buckets_size;
    Py_buffer values;
    if (!PyArg_ParseTuple(arguments, "y#y*", &buckets, &buckets_size, &values))
        return NULL;
    Bucket **pages = PyMem_Calloc(PAGES, sizeof *pages);
    Buffer out = {0};
    if (pages &&
        add_all(pages, (Text){buckets, (size_t)buckets_size},
                (Text){values.buf, (size_t)values.len}) &&
        buffer_room(&out, (size_t)buckets_size + 2 * PAGE_BUCKETS * sizeof(Bucket)))
        list_in_order(pages, &out);
    PyObject *filled =
        out.has_failed ? PyErr_NoMemory() : Py_BuildValue("y#", out.data, (Py_ssize_t)out.size);
    for (size_t page = 0; pages && page < PAGES; page++)
        if (pages[page])
            PyMem_Free(pages[page]);
    PyMem_Free(pages);
    PyMem_Free(out.data);
    PyBuffer_Release(&values);
    return filled;
}
