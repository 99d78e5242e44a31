/* A float's shortest digits, which JSON lines and CSV share.
 *
 * They must be orjson's, as the twin's are. Its versions differ only in how they write an exponent,
 * so whatever needs one is left to it. For the rest, which is much of a writer's work, 128 bits
 * hold all the arithmetic exactly, and no float object need be made.
 */
#include "writer.h"

#include <math.h>

#define MAX_DECIMALS 20
#define ZEROS 0x3030303030303030u
#define GROUP 64

static uint64_t powers_of_five[MAX_DECIMALS + 1];
static uint32_t four_digits[10000]; /* One digit a byte, the first in the lowest. */

void prepare_digits(void)
{
    powers_of_five[0] = 1;
    for (int power = 1; power <= MAX_DECIMALS; power++)
        powers_of_five[power] = 5 * powers_of_five[power - 1];
    for (uint32_t n = 0; n < 10000; n++)
        four_digits[n] = n / 1000 | n / 100 % 10 << 8 | n / 10 % 10 << 16 | n % 10 << 24;
}

typedef struct {
    uint64_t digits; /* Always 17, with zeros after the shortest. */
    int before_point;
} Decimal;

/* Find the shortest decimal inside the float's rounding interval, in exact fixed-point arithmetic.
 * It has no branches, since one on a float's last digits could not be predicted. */
static inline Decimal shortest(uint64_t bits)
{
    uint64_t mantissa = (bits & (((uint64_t)1 << 52) - 1)) | (uint64_t)1 << 52;
    int halvings = 1075 - (int)(bits >> 52 & 2047);
    /* Scale by a power of ten, so that neighbouring floats are 1 to 10 apart. */
    int decimals = (halvings * 315653 >> 20) + 1; /* That ratio is log10(2). */
    int shift = (halvings - decimals) & 63;
    uint64_t gap = powers_of_five[decimals], one = (uint64_t)1 << shift; /* In 2 ** -shift. */
    unsigned __int128 scaled = (unsigned __int128)mantissa * gap;
    uint64_t whole = (uint64_t)(scaled >> shift), fraction = (uint64_t)scaled & (one - 1);

    /* At most one multiple of ten reads back as this float. Else take the nearest, ties to even. */
    uint64_t last = whole % 10, down = last * one + fraction, up = 10 * one - down;
    uint64_t goes_up = 2 * up < gap, goes_to_ten = goes_up | (2 * down < gap);
    uint64_t nearest = last + (2 * fraction + (whole & 1) > one);
    uint64_t digits = whole - last + 10 * goes_up + (nearest & (goes_to_ten - 1));
    uint64_t is_short = digits < 10000000000000000u;
    return (Decimal){digits + (9 * digits & -is_short), 17 - decimals - (int)is_short};
}

static inline uint64_t eight_digits(uint32_t number)
{
    return four_digits[number / 10000] | (uint64_t)four_digits[number % 10000] << 32;
}

static inline void spell(Cell *cell, Decimal decimal)
{
    uint32_t upper = (uint32_t)(decimal.digits / 100000000);
    uint64_t middle = eight_digits(upper % 100000000);
    uint64_t tail = eight_digits((uint32_t)(decimal.digits % 100000000));
    int zeros = tail     ? __builtin_clzll(tail) >> 3
                : middle ? 8 + (__builtin_clzll(middle) >> 3)
                         : 16;
    int count = 17 - zeros, point = decimal.before_point;
    uint64_t first = upper / 100000000 | middle << 8 | ZEROS;
    middle |= ZEROS;
    tail |= ZEROS;

    /* All the digits go where those after the point belong. Any before it then move back. */
    char *start = cell->digits;
    *start = '-';
    start += cell->number.bits >> 63;
    char *at = start + (point > 0 ? 1 : 2 - point);
    memcpy(start, "0.000000", 8);
    *at = (char)first;
    memcpy(at + 1, &middle, 8);
    memcpy(at + 9, &tail, 8);
    if (point >= 8) {
        memmove(start, at, (size_t)point);
        start[point] = '.';
    } else if (point > 0) {
        uint64_t before = ((uint64_t)1 << 8 * point) - 1;
        first = (first & before) | (uint64_t)'.' << 8 * point | (first & ~before) << 8;
        memcpy(start, &first, 8);
    }
    cell->size = (uint32_t)(at - cell->digits + Py_MAX(count, point + 1));
}

/* In two loops over a group, so that the processor can work on several floats at once. */
bool spell_usual(Cell *cell, const Cell *end)
{
    bool has_rare = false;
    while (cell < end) {
        Cell *cells[GROUP];
        Decimal decimals[GROUP];
        int count = 0;
        for (; cell < end && count < GROUP; cell++) {
            if (cell->type != REAL)
                continue;
            if (is_rare(cell->number.real)) {
                cell->size = 0;
                has_rare = true;
            } else if (cell->number.bits) {
                cells[count] = cell;
                decimals[count++] = shortest(cell->number.bits);
            } else {
                memcpy(cell->digits, "0.0", cell->size = 3);
            }
        }
        for (int index = 0; index < count; index++)
            spell(cells[index], decimals[index]);
    }
    return !has_rare;
}

static bool ask_orjson(Cell *cell)
{
    static PyObject *dumps;
    PyObject *text = call_library(&dumps, "orjson", "dumps", PyFloat_FromDouble(cell->number.real));
    const char *digits = text ? PyBytes_AsString(text) : NULL;
    if (digits) {
        cell->size = (uint32_t)Py_MIN((size_t)PyBytes_Size(text), MAX_DIGITS);
        memcpy(cell->digits, digits, cell->size);
    }
    Py_XDECREF(text);
    return digits != NULL;
}

/* A NaN or an infinity gets no digits. */
bool find_digits(Rows *rows)
{
    Cell *cell = ITEMS(Cell, rows->cells), *end = cell + COUNT(Cell, rows->cells);
    if (rows->has_digits)
        return true;
    share_gil(rows);
    rows->has_digits = spell_usual(cell, end);
    take_gil(rows);
    for (; !rows->has_digits && cell < end; cell++)
        if (cell->type == REAL && !cell->size && isfinite(cell->number.real) && !ask_orjson(cell))
            return false;
    return rows->has_digits = true;
}
