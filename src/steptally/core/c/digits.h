/* Writing digits, eight at a time. All of it needs `prepare_digits` first, and then no GIL. */
#ifndef STEPTALLY_DIGITS_H
#define STEPTALLY_DIGITS_H

#include "common.h"

#pragma GCC visibility push(hidden)

#define MAX_DIGITS 24 /* The room that any number needs. */
#define ZEROS 0x3030303030303030u
#define LOWEST_POINT (-4) /* orjson writes 0.00001 and 1e-6, */
#define HIGHEST_POINT 16  /* and 1000000000000000.0 and 1e16. */

extern uint32_t four_digits[10000]; /* One digit a byte, the first in the lowest. */

static inline uint64_t eight_digits(uint32_t number)
{
    return four_digits[number / 10000] | (uint64_t)four_digits[number % 10000] << 32;
}

/* Put a point after that many of eight characters. The last one drops out. */
static inline uint64_t with_point(uint64_t text, int before_point)
{
    uint64_t before = ((uint64_t)1 << 8 * before_point) - 1;
    return (text & before) | (uint64_t)'.' << 8 * before_point | (text & ~before) << 8;
}

char *write_long_integer(char *at, uint64_t number);

/* It has no branch on the number of digits, which could not be predicted for token ids. */
static inline char *write_integer(char *at, Type type, Number number)
{
    bool is_negative = type == SIGNED && number.whole < 0;
    uint64_t size = is_negative ? 0 - number.bits : number.bits;
    *at = '-';
    at += is_negative;
    if (__builtin_expect(size >= 100000000, 0))
        return write_long_integer(at, size);
    uint64_t text = eight_digits((uint32_t)size);
    unsigned leading_bits = (unsigned)__builtin_ctzll(text | (uint64_t)1 << 56) & 56;
    text = (text | ZEROS) >> leading_bits;
    memcpy(at, &text, 8);
    return at + 8 - leading_bits / 8;
}

/* digits.c */
bool prepare_digits(void);
char *write_double(char *at, double real); /* It must be finite. */
/* Write mantissa * 2 ** exponent. Below a power of two, the next float is half as near. */
char *write_any_float(char *at, uint64_t mantissa, int exponent, bool is_power_of_two);
unsigned __int128 power_of_ten(int power); /* Its first 128 bits, rounded up. */

static inline int floor_log10_of_two_to(int power)
{
    return power * 1262611 >> 22;
}

static inline int floor_log2_of_ten_to(int power)
{
    return power * 1741647 >> 19;
}

/* singles.c */
void prepare_singles(void);
/* Write float32 values, each with a comma after it. A NaN or an infinity is `null`. */
char *write_singles(char *at, const char *from, size_t count);
bool widen_single(const char *from, double *real); /* This one needs the GIL. */

#pragma GCC visibility pop
#endif
