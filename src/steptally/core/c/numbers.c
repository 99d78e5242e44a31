/* Numbers as numpy holds them, in its scalars and its arrays. */
#include "common.h"

#include <math.h>

#define MAX_SCALAR_TYPES 24

Type type_of_kind(int kind)
{
    return kind == 'f'   ? REAL
           : kind == 'i' ? SIGNED
           : kind == 'u' ? UNSIGNED
           : kind == 'b' ? BOOLEAN
                         : NOTHING;
}

bool layout_of(int struct_code, Layout *layout)
{
    static const char codes[] = "?bhiqBHIQefd";
    static const Layout layouts[] = {
        {BOOLEAN, 1},  {SIGNED, 1},   {SIGNED, 2},   {SIGNED, 4}, {SIGNED, 8}, {UNSIGNED, 1},
        {UNSIGNED, 2}, {UNSIGNED, 4}, {UNSIGNED, 8}, {REAL, 2},   {REAL, 4},   {REAL, 8},
    };
    const char *found = memchr(codes, struct_code, sizeof codes - 1);
    if (found)
        *layout = layouts[found - codes];
    return found != NULL;
}

/* Exactly: a subclass may hide values, and other buffers need not be columns of numbers. */
static bool is_ndarray(PyObject *object)
{
    static PyTypeObject *ndarray;
    if (!ndarray && !(PyType_GetFlags(Py_TYPE(object)) & Py_TPFLAGS_HEAPTYPE)) {
        PyObject *name = PyType_GetName(Py_TYPE(object));
        if (!name)
            PyErr_Clear();
        else if (!PyUnicode_CompareWithASCIIString(name, "ndarray"))
            ndarray = Py_TYPE(object);
        Py_XDECREF(name);
    }
    return Py_TYPE(object) == ndarray;
}

/* Take an ndarray of plain numbers, with its struct code. Only then must `view` be released. */
bool view_numbers(PyObject *array, int flags, Py_buffer *view, char *code, Layout *layout)
{
    if (!is_ndarray(array))
        return false;
    if (PyObject_GetBuffer(array, view, flags) < 0) {
        PyErr_Clear();
        return false;
    }
    char given = view->format[0];
    *code = given == 'l' ? 'q' : given == 'L' ? 'Q' : given;
    if (strlen(view->format) == 1 && layout_of(*code, layout) &&
        layout->size == (size_t)view->itemsize)
        return true;
    PyBuffer_Release(view);
    return false;
}

double from_half(uint16_t half)
{
    int exponent = half >> 10 & 31, fraction = half & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(fraction + 1024, exponent - 25)
                                 : ldexp(fraction, -24);
    return half >> 15 ? -size : size;
}

typedef struct {
    PyTypeObject *type;
    Layout layout; /* Of the number, which follows the object's head. */
} ScalarType;

static ScalarType scalar_types[MAX_SCALAR_TYPES];
static size_t scalar_type_count;

static const Layout *find_layout(PyObject *value)
{
    for (size_t index = 0; index < scalar_type_count; index++)
        if (scalar_types[index].type == Py_TYPE(value))
            return &scalar_types[index].layout;
    return NULL;
}

/* The sample's own buffer says where its number is, so nothing is assumed of numpy's layout. */
PyObject *learn_scalar(PyObject *module, PyObject *arguments)
{
    (void)module;
    PyObject *sample;
    int kind;
    Py_buffer view;
    if (!PyArg_ParseTuple(arguments, "OC", &sample, &kind) ||
        PyObject_GetBuffer(sample, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    bool is_inside = view.buf == sample + 1 && view.len >= 1 && view.len <= 8;
    Layout layout = {type_of_kind(kind), (size_t)view.len};
    PyBuffer_Release(&view);
    if (is_inside && !find_layout(sample) && scalar_type_count < MAX_SCALAR_TYPES) {
        Py_INCREF((PyObject *)Py_TYPE(sample));
        scalar_types[scalar_type_count++] = (ScalarType){Py_TYPE(sample), layout};
    }
    return Py_NewRef(Py_None);
}

bool read_numpy_scalar(PyObject *value, Type *type, Number *number)
{
    const Layout *layout = find_layout(value);
    if (layout) {
        *type = layout->type;
        *number = read_raw(*layout, (const char *)(value + 1));
    }
    return layout != NULL;
}

PyObject *number_object(Type type, Number number)
{
    return type == REAL       ? PyFloat_FromDouble(number.real)
           : type == SIGNED   ? PyLong_FromLongLong(number.whole)
           : type == UNSIGNED ? PyLong_FromUnsignedLongLong(number.bits)
           : type == BOOLEAN  ? PyBool_FromLong(number.bits != 0)
                              : Py_NewRef(Py_None);
}
