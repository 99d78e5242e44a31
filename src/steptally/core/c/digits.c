/* A float64's shortest digits, which JSON lines and CSV share. They must be orjson's, as the twin's
 * are. From 1e-4 to 1e15, which is much of a writer's work, 128 bits hold all the arithmetic
 * exactly. The rest follows Raffaello Giulietti's Schubfach algorithm.
 */
#include "writer.h"

#include <math.h>

#define MAX_DECIMALS 20
#define GROUP 64
#define MIN_POWER (-292)
#define MAX_POWER 324
#define LIMBS 28 /* They hold 5 ** MAX_POWER, or 128 bits of 5 ** MIN_POWER. */

uint32_t four_digits[10000];
static uint64_t powers_of_five[MAX_DECIMALS + 1];
static unsigned __int128 powers_of_ten[MAX_POWER - MIN_POWER + 1];
static bool exponent_has_plus; /* orjson's versions differ in this alone. */

unsigned __int128 power_of_ten(int power)
{
    return powers_of_ten[power - MIN_POWER];
}

/* Return the first 128 bits of a long number, rounded up. Its lowest limb comes first. */
static unsigned __int128 first_bits(const uint32_t *limbs, bool has_remainder)
{
    int top = LIMBS - 1;
    while (!limbs[top])
        top--;
    unsigned __int128 first = 0;
    for (int index = top; index > top - 4; index--)
        first = first << 32 | (index >= 0 ? limbs[index] : 0);
    uint64_t next = (uint64_t)(top >= 4 ? limbs[top - 4] : 0) << __builtin_clz(limbs[top]);
    for (int index = 0; index < top - 4; index++)
        has_remainder |= limbs[index] != 0;
    return (first << __builtin_clz(limbs[top]) | next >> 32) + (has_remainder || (uint32_t)next);
}

static void prepare_powers(void)
{
    uint32_t rising[LIMBS] = {1}, falling[LIMBS] = {[LIMBS - 1] = 1u << 31};
    for (int power = 0; power <= MAX_POWER; power++) {
        powers_of_ten[power - MIN_POWER] = first_bits(rising, false);
        if (power && -power >= MIN_POWER)
            powers_of_ten[-power - MIN_POWER] = first_bits(falling, true);
        uint64_t carry = 0, remainder = 0;
        for (int low = 0, high = LIMBS - 1; low < LIMBS; low++, high--) {
            carry = (carry >> 32) + (uint64_t)5 * rising[low];
            rising[low] = (uint32_t)carry;
            remainder = remainder % 5 << 32 | falling[high];
            falling[high] = (uint32_t)(remainder / 5);
        }
    }
    powers_of_five[0] = 1;
    for (int power = 1; power <= MAX_DECIMALS; power++)
        powers_of_five[power] = 5 * powers_of_five[power - 1];
}

/* The tables are made when they are first needed, since a process that only logs has no use for
 * them. The import lets other threads run, so it comes before the second check. */
bool prepare_digits(void)
{
    static PyObject *dumps;
    static bool is_prepared;
    if (is_prepared)
        return true;
    PyObject *sample = call_library(&dumps, "orjson", "dumps", PyFloat_FromDouble(1e16));
    const char *text = sample ? PyBytes_AsString(sample) : NULL;
    if (text && !is_prepared) {
        exponent_has_plus = strchr(text, '+');
        for (uint32_t n = 0; n < 10000; n++)
            four_digits[n] = n / 1000 | n / 100 % 10 << 8 | n / 10 % 10 << 16 | n % 10 << 24;
        prepare_powers();
        prepare_singles();
        is_prepared = true;
    }
    Py_XDECREF(sample);
    return is_prepared && !PyErr_Occurred();
}

char *write_long_integer(char *at, uint64_t number)
{
    at = write_integer(at, UNSIGNED, (Number){.bits = number / 100000000});
    uint64_t text = eight_digits((uint32_t)(number % 100000000)) | ZEROS;
    memcpy(at, &text, 8);
    return at + 8;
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
    int decimals = floor_log10_of_two_to(halvings) + 1;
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

/* Multiply by a power of ten, and keep in the lowest bit whether any fraction was lost. */
static inline uint64_t scale_to_odd(unsigned __int128 power, uint64_t number)
{
    unsigned __int128 low = (unsigned __int128)(uint64_t)power * number;
    unsigned __int128 high = (power >> 64) * number + (low >> 64);
    return (uint64_t)(high >> 64) | ((uint64_t)high > 1);
}

/* The float and the ends of its rounding interval are scaled as in `shortest`, in quarters. */
static inline Decimal shortest_of_any(uint64_t mantissa, int exponent, bool is_power_of_two)
{
    /* The constant is log10(4 / 3), since such an interval is that much narrower. */
    int decimals = -((exponent * 1262611 - (is_power_of_two ? 524031 : 0)) >> 22);
    int shift = exponent + floor_log2_of_ten_to(decimals) + 1;
    unsigned __int128 power = power_of_ten(decimals);
    uint64_t is_odd = mantissa & 1; /* Then the ends read back as its neighbours. */
    uint64_t scaled = scale_to_odd(power, 4 * mantissa << shift);
    uint64_t low = scale_to_odd(power, (4 * mantissa - 2 + is_power_of_two) << shift) + is_odd;
    uint64_t high = scale_to_odd(power, (4 * mantissa + 2) << shift) - is_odd;

    uint64_t whole = scaled / 4, ten = whole - whole % 10;
    bool has_ten_below = low <= 4 * ten, has_ten_above = 4 * ten + 40 <= high;
    bool is_nearer_above = scaled % 4 + (whole & 1) > 2;
    bool goes_up = (low > 4 * whole) | (is_nearer_above & (4 * whole + 4 <= high));
    uint64_t goes_to_ten = -(uint64_t)((whole >= 10) & (has_ten_below != has_ten_above));
    uint64_t digits =
        ((ten + 10 * has_ten_above) & goes_to_ten) | ((whole + goes_up) & ~goes_to_ten);
    uint64_t is_short = digits < 10000000000000000u;
    Decimal decimal = {digits + (9 * digits & -is_short), 17 - decimals - (int)is_short};
    for (; decimal.digits < 10000000000000000u; decimal.before_point--)
        decimal.digits *= 10;
    return decimal;
}

/* Write it without an exponent. */
static inline char *spell(char *start, Decimal decimal)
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
    char *at = start + (point > 0 ? 1 : 2 - point);
    memcpy(start, "0.000000", 8);
    *at = (char)first;
    memcpy(at + 1, &middle, 8);
    memcpy(at + 9, &tail, 8);
    if (point >= 8) {
        memmove(start, at, (size_t)point);
        start[point] = '.';
    } else if (point > 0) {
        first = with_point(first, point);
        memcpy(start, &first, 8);
    }
    return at + Py_MAX(count, point + 1);
}

char *write_any_float(char *at, uint64_t mantissa, int exponent, bool is_power_of_two)
{
    Decimal decimal = shortest_of_any(mantissa, exponent, is_power_of_two);
    int point = decimal.before_point;
    if (point >= LOWEST_POINT && point <= HIGHEST_POINT)
        return spell(at, decimal);
    at = spell(at, (Decimal){decimal.digits, 1});
    at -= at[-1] == '0' ? 2 : 0; /* It is 1e-7, not 1.0e-7. */
    *at++ = 'e';
    *at = point > 0 ? '+' : '-';
    at += point <= 0 || exponent_has_plus;
    uint32_t power = (uint32_t)(point > 0 ? point - 1 : 1 - point);
    int size = 1 + (power >= 10) + (power >= 100);
    uint32_t text = (four_digits[power] | (uint32_t)ZEROS) >> 8 * (4 - size);
    memcpy(at, &text, 3); /* A fourth byte could be past the room. */
    return at + size;
}

static inline bool is_usual(double real)
{
    return fabs(real) >= 1e-4 && fabs(real) < 1e15;
}

static inline char *write_sign(char *at, double real)
{
    *at = '-';
    return at + ((Number){.real = real}.bits >> 63);
}

char *write_double(char *at, double real)
{
    uint64_t bits = (Number){.real = real}.bits, hidden_bit = (uint64_t)1 << 52;
    at = write_sign(at, real);
    if (is_usual(real))
        return spell(at, shortest(bits));
    if (real == 0)
        return copy_bytes(at, "0.0", 3);
    uint64_t fraction = bits % hidden_bit;
    int biased = (int)(bits >> 52 & 2047);
    if (!biased)
        return write_any_float(at, fraction, -1074, false);
    return write_any_float(at, fraction | hidden_bit, biased - 1075, !fraction && biased > 1);
}

/* In two loops over a group, so that the processor can work on several floats at once. */
static void spell_cells(Cell *cell, const Cell *end)
{
    while (cell < end) {
        Cell *cells[GROUP];
        Decimal decimals[GROUP];
        int count = 0;
        for (; cell < end && count < GROUP; cell++) {
            if (cell->type != REAL)
                continue;
            if (is_usual(cell->number.real)) {
                cells[count] = cell;
                decimals[count++] = shortest(cell->number.bits);
            } else if (isfinite(cell->number.real)) {
                cell->size =
                    (uint32_t)(write_double(cell->digits, cell->number.real) - cell->digits);
            }
        }
        for (int index = 0; index < count; index++) {
            Cell *usual = cells[index];
            char *start = write_sign(usual->digits, usual->number.real);
            usual->size = (uint32_t)(spell(start, decimals[index]) - usual->digits);
        }
    }
}

/* A NaN or an infinity gets no digits, so its size stays 0. */
void find_digits(Rows *rows)
{
    Cell *first = ITEMS(Cell, rows->cells);
    if (!rows->has_digits)
        spell_cells(first, first + COUNT(Cell, rows->cells));
    rows->has_digits = true;
}
