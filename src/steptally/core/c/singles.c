/* The shortest digits that read back as the same float32. They are laid out as a float64 with those
 * digits is, so the twin gets the same text from orjson.
 *
 * A rollout has thousands, of any size, so the usual case has no branch that depends on the value.
 * One multiplication scales it, as in digits.c. That is not exact for every exponent, but there are
 * few enough float32 values that all have been compared with an exact method.
 */
#include "digits.h"

#include <math.h>

#define MANTISSA_BITS 23
#define HIDDEN_BIT ((uint32_t)1 << MANTISSA_BITS)
#define GROUP 64
#define BIAS 150
#define SIGN_BIT ((uint32_t)1 << 31)
#define FIRST_LARGE (BIAS << MANTISSA_BITS) /* 2 ** 23. Below it, neighbours never tie. */
#define FEWEST_BEFORE_POINT (-37)
#define MOST_BEFORE_POINT 7
/* Its shortest digits, 7.038531e-26, are the only ones that become another float32 if they are read
 * as a float64 first, as readers of JSON do. So it gets the float64's digits. */
#define ROUNDS_TWICE 0x15ae43fd

/* For each exponent: the gap between neighbours, scaled to lie from 0.1 to 1, in 2 ** -64. */
static struct {
    uint64_t gap;
    int decimals; /* The power of ten that scaled it. */
} scales[256];

/* How a number is laid out, by how many digits it has before the point. */
typedef struct {
    uint64_t before; /* A mask of the digits before the point. */
    uint64_t shift;  /* A factor that moves the others past the point, and any zeros after it. */
    uint64_t start;  /* Eight zeros, and the point in its place. */
    char exponent[4];
    uint8_t exponent_size, zeros, before_point;
    uint8_t bare_size; /* The size if no digit follows the point: "1.0", or the "1" of "1e-7". */
} Form;

static Form forms[MOST_BEFORE_POINT - FEWEST_BEFORE_POINT + 1];

void prepare_singles(void)
{
    for (int biased = 1; biased < BIAS; biased++) {
        int decimals = -floor_log10_of_two_to(biased - BIAS) - 1;
        int shift = 63 - (biased - BIAS) - floor_log2_of_ten_to(decimals);
        scales[biased].gap = (uint64_t)((power_of_ten(decimals) - 1) >> shift) + 1;
        scales[biased].decimals = decimals;
    }
    for (int point = FEWEST_BEFORE_POINT; point <= MOST_BEFORE_POINT; point++) {
        Form *form = &forms[point - FEWEST_BEFORE_POINT];
        form->before_point = (uint8_t)Py_MAX(point, 1);
        if (point >= LOWEST_POINT) {
            form->zeros = (uint8_t)(form->before_point - point);
            form->bare_size = (uint8_t)(form->before_point + 2);
        } else {
            char text[2 + MAX_DIGITS] = "e";
            char *end = write_integer(text + 1, SIGNED, (Number){.whole = point - 1});
            memcpy(form->exponent, text, sizeof form->exponent);
            form->exponent_size = (uint8_t)(end - text);
            form->bare_size = 1;
        }
        form->before = form->zeros ? 0 : ((uint64_t)1 << 8 * form->before_point) - 1;
        form->shift = (uint64_t)256 << 8 * form->zeros;
        form->start = with_point(ZEROS, form->before_point);
    }
}

typedef struct {
    uint32_t digits; /* Always 9, with zeros after the shortest. */
    int before_point;
} Decimal;

/* It takes any bits, but its answer counts only if they are usual. */
static inline Decimal shortest(uint32_t bits)
{
    uint8_t biased = (uint8_t)(bits >> MANTISSA_BITS);
    uint64_t gap = scales[biased].gap;
    unsigned __int128 scaled = (unsigned __int128)(bits % HIDDEN_BIT | HIDDEN_BIT) * gap;
    uint64_t fraction = (uint64_t)scaled;

    /* At most one whole number reads back as this float. Else one more digit does, ties to even. */
    uint64_t above = fraction + gap / 2;
    uint32_t whole = (uint32_t)(scaled >> 64) + (above < fraction);
    uint64_t last = ((fraction >> 4) * 10 + ((uint64_t)1 << 59) - 1 + (fraction >> 63)) >> 60;
    uint32_t digits = 10 * whole + ((uint32_t)last & -(uint32_t)(above >= gap));
    int missing = (whole < 10000000) + (whole < 1000000);
    static const uint32_t factors[] = {1, 10, 100};
    return (Decimal){digits * factors[missing], 8 - missing - scales[biased].decimals};
}

static inline char *spell(char *at, Decimal decimal)
{
    const Form *form = &forms[decimal.before_point - FEWEST_BEFORE_POINT];
    uint64_t first = decimal.digits / 100000000, rest = eight_digits(decimal.digits % 100000000);
    unsigned count = (unsigned)(63 - __builtin_clzll(rest << 4 | 1) + 12) / 8 + form->zeros;

    /* All the digits go where those after the point belong. Any before it then move back. */
    uint64_t text = first | rest << 8;
    uint64_t head = (text & form->before) | (text & ~form->before) * form->shift | form->start;
    rest |= ZEROS;
    memcpy(at + 2 + form->zeros, &rest, 8);
    memcpy(at, &head, 8);
    at += count > form->before_point ? count + 1 : form->bare_size;
    memcpy(at, form->exponent, sizeof form->exponent);
    return at + form->exponent_size;
}

__attribute__((noinline)) static char *write_rare(char *at, uint32_t bits)
{
    uint32_t fraction = bits % HIDDEN_BIT;
    int biased = (int)(bits >> MANTISSA_BITS);
    float single;
    memcpy(&single, &bits, sizeof single);
    if (!bits || bits == ROUNDS_TWICE)
        return write_double(at, single);
    if (!biased)
        return write_any_float(at, fraction, 1 - BIAS, false);
    return write_any_float(at, fraction | HIDDEN_BIT, biased - BIAS, !fraction && biased > 1);
}

static inline uint32_t bits_at(const char *from, size_t index)
{
    uint32_t bits;
    memcpy(&bits, from + index * sizeof bits, sizeof bits);
    return bits;
}

/* In two loops, so that the processor can work on several floats at once. */
static inline char *write_group(char *at, const char *from, size_t count)
{
    Decimal decimals[GROUP];
    for (size_t index = 0; index < count; index++)
        decimals[index] = shortest(bits_at(from, index));
    for (size_t index = 0; index < count; index++) {
        uint32_t bits = bits_at(from, index);
        char *digits = at + (bits >> 31);
        *at = '-';
        bits &= ~SIGN_BIT;
        bool is_usual = bits >= HIDDEN_BIT && bits < FIRST_LARGE && bits % HIDDEN_BIT;
        if (__builtin_expect(is_usual && bits != ROUNDS_TWICE, 1))
            at = spell(digits, decimals[index]);
        else
            at =
                bits >> MANTISSA_BITS == 255 ? copy_bytes(at, "null", 4) : write_rare(digits, bits);
        *at++ = ',';
    }
    return at;
}

char *write_singles(char *at, const char *from, size_t count)
{
    for (size_t done = 0; done < count; done += GROUP)
        at = write_group(at, from + done * sizeof(float), Py_MIN(count - done, GROUP));
    return at;
}

/* Find the float64 that a reader takes those digits for. */
bool widen_single(const char *from, double *real)
{
    *real = read_raw((Layout){REAL, sizeof(float)}, from).real;
    if (!isfinite(*real))
        return true;
    char text[MAX_DIGITS + 2];
    write_singles(text, from, 1)[-1] = 0;
    *real = PyOS_string_to_double(text, NULL, NULL);
    return *real != -1 || !PyErr_Occurred();
}
