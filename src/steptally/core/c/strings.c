/* Text to UTF-8, and on to JSON. A rollout is mostly ASCII that needs no escape, so each of these
 * passes over a stretch of that at once, and takes the rest a character at a time. */
#include "common.h"

#if defined(__SSE2__) && !defined(STEPTALLY_PORTABLE)
#define HAS_SSE2
#include <emmintrin.h>
#endif

#define STRETCH 16
#define PIECE_BYTES 4096 /* Room for the worst case is made for this much at a time. */
#define MAX_ESCAPE_BYTES 6

typedef unsigned char Stretch __attribute__((vector_size(STRETCH)));

static inline Stretch load(const void *from)
{
    Stretch bytes;
    memcpy(&bytes, from, sizeof bytes);
    return bytes;
}

/* Return the top bit of each byte, the first byte's lowest. */
static inline uint64_t top_bits(Stretch flags)
{
#ifdef HAS_SSE2
    return (unsigned)_mm_movemask_epi8((__m128i)flags);
#else
    const uint64_t gather = 0x0002040810204081; /* Moves all eight into the top byte. */
    uint64_t half[2];
    flags &= 0x80;
    memcpy(half, &flags, sizeof half);
    return half[0] * gather >> 56 | half[1] * gather >> 56 << 8;
#endif
}

/* Return the place of the first byte that has its top bit set, or STRETCH. */
static inline size_t first_set(Stretch flags)
{
    uint64_t places = top_bits(flags);
    return places ? (size_t)__builtin_ctzll(places) : STRETCH;
}

/* It writes four bytes whatever the size: in mixed text, a branch on that is mispredicted. */
static inline char *write_character(char *at, Py_UCS4 code)
{
    static const uint32_t marks[] = {0, 0xc080, 0xe08080, 0xf0808080};
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    uint32_t spread =
        code >> 18 << 24 | (code >> 12 & 63) << 16 | (code >> 6 & 63) << 8 | (code & 63);
    uint32_t bytes = __builtin_bswap32((more ? spread | marks[more] : code) << 8 * (3 - more));
    memcpy(at, &bytes, sizeof bytes);
    return at + 1 + more;
}

static inline bool is_surrogate(Py_UCS4 code)
{
    return code >> 11 == 0xd800 >> 11;
}

/* A code past ASCII becomes some byte with its top bit set. */
static inline Stretch narrow(const Py_UCS4 *codes)
{
#ifdef HAS_SSE2
    __m128i first = _mm_packs_epi32((__m128i)load(codes), (__m128i)load(codes + 4));
    __m128i second = _mm_packs_epi32((__m128i)load(codes + 8), (__m128i)load(codes + 12));
    return (Stretch)_mm_packus_epi16(first, second);
#else
    unsigned char bytes[STRETCH];
    for (int index = 0; index < STRETCH; index++)
        bytes[index] = (unsigned char)Py_MIN(codes[index], 0x80);
    return load(bytes);
#endif
}

typedef int32_t Codes __attribute__((vector_size(STRETCH)));

static inline Codes choose(Codes where, Codes yes, Codes no)
{
    return (where & yes) | (~where & no);
}

/* A stretch of a script that is not Latin, four codes at a time. NULL at a surrogate. */
static inline char *write_dense(char *at, const Py_UCS4 *codes)
{
    int32_t words[STRETCH], sizes[STRETCH];
    Codes surrogates = {0};
    for (int index = 0; index < STRETCH; index += 4) {
        Codes code = (Codes)load(codes + index);
        Codes two = code >= 0x80, three = code >= 0x800, four = code >= 0x10000; /* -1 or 0. */
        Codes tail = (code >> 12 & 63) << 8 | (code >> 6 & 63) << 16 | (code & 63) << 24;
        Codes word = choose(two, 0x80c0 | code >> 6 | (tail >> 16 & 0x3f00), code);
        word = choose(three, 0x8080e0 | tail >> 8, word);
        word = choose(four, (int32_t)0x808080f0 | code >> 18 | tail, word);
        Codes size = 1 - two - three - four;
        memcpy(words + index, &word, sizeof word);
        memcpy(sizes + index, &size, sizeof size);
        surrogates |= code >> 11 == 0xd800 >> 11;
    }
    for (int index = 0; index < STRETCH; at += sizes[index++])
        memcpy(at, &words[index], sizeof *words);
    return top_bits((Stretch)surrogates) ? NULL : at;
}

/* It fetches about as fast as memory delivers, which is half a line for a stretch of ASCII. */
char *write_utf8(char *at, const Py_UCS4 *codes, size_t count, uintptr_t *wanted)
{
    uintptr_t next = *wanted;
    for (const Py_UCS4 *end = codes + count; codes < end;) {
        for (size_t plain = STRETCH; plain == STRETCH && end - codes > STRETCH;) {
            next += LINE_BYTES / 2;
            __builtin_prefetch((const void *)next, 0, 2);
            Stretch bytes = narrow(codes);
            memcpy(at, &bytes, sizeof bytes);
            plain = first_set(bytes);
            at += plain;
            codes += plain;
        }
        next += LINE_BYTES;
        __builtin_prefetch((const void *)next, 0, 2);
        if (end - codes >= STRETCH && codes[2] >= 0x80) {
            at = write_dense(at, codes);
            codes += STRETCH;
        } else {
            at = is_surrogate(*codes) ? NULL : write_character(at, *codes);
            codes++;
        }
        if (!at)
            return NULL;
    }
    *wanted = next;
    return at;
}

/* Return the size of the character that begins here, or 0 unless it is the one way to spell one. */
static inline size_t character_size(const unsigned char *at, size_t left)
{
    static const Py_UCS4 lowest[] = {0, 0x80, 0x800, 0x10000};
    if (*at < 0xc0)
        return *at < 0x80;
    size_t more = *at < 0xe0 ? 1 : *at < 0xf0 ? 2 : 3;
    Py_UCS4 code = *at & 127u >> more;
    for (size_t index = 1; index <= more; index++) {
        if (index == left || at[index] >> 6 != 2)
            return 0;
        code = code << 6 | (at[index] & 63u);
    }
    return code >= lowest[more] && code <= 0x10ffff && !is_surrogate(code) ? 1 + more : 0;
}

static inline bool is_ascii_line(const unsigned char *at)
{
    Stretch any = {0};
    for (int offset = 0; offset < LINE_BYTES; offset += STRETCH)
        any |= load(at + offset);
    return !top_bits(any);
}

bool is_utf8(Text text)
{
    const unsigned char *at = (const unsigned char *)text.data, *end = at + text.size;
    while (at < end) {
        while (end - at > LINE_BYTES && is_ascii_line(at))
            at += LINE_BYTES;
        while (end - at > STRETCH && first_set(load(at)) == STRETCH)
            at += STRETCH;
        at += end - at > STRETCH ? first_set(load(at)) : 0;
        do { /* In most scripts more follow, after a space at most. */
            size_t size = character_size(at, (size_t)(end - at));
            if (!size)
                return false;
            at += size;
        } while (end - at >= 2 && (at[0] | at[1]) >= 0x80);
    }
    return true;
}

static inline char *write_json_byte(char *at, unsigned char byte)
{
    static const char letters[256] = {
        ['\b'] = 'b', ['\t'] = 't', ['\n'] = 'n',  ['\f'] = 'f',
        ['\r'] = 'r', ['"'] = '"',  ['\\'] = '\\',
    };
    if (letters[byte])
        return copy_bytes(at, (char[]){'\\', letters[byte]}, 2);
    if (byte >= ' ')
        return copy_bytes(at, (char[]){(char)byte}, 1);
    const char *hex = "0123456789abcdef";
    return copy_bytes(at, (char[]){'\\', 'u', '0', '0', hex[byte / 16], hex[byte % 16]}, 6);
}

static inline Stretch needs_escape(Stretch bytes)
{
    return (Stretch)((bytes < ' ') | (bytes == '"') | (bytes == '\\'));
}

/* It finds all of a line's escapes first, so no load waits for one. It reads a line further. */
static inline char *write_escaped_line(char *at, const char *from)
{
    uint64_t escapes = 0;
    for (int offset = 0; offset < LINE_BYTES; offset += STRETCH)
        escapes |= top_bits(needs_escape(load(from + offset))) << offset;
    int done = 0;
    for (; escapes; escapes &= escapes - 1) {
        int place = __builtin_ctzll(escapes);
        memcpy(at, from + done, LINE_BYTES);
        at = write_json_byte(at + place - done, (unsigned char)from[place]);
        done = place + 1;
    }
    memcpy(at, from + done, LINE_BYTES);
    return at + LINE_BYTES - done;
}

static inline char *write_escaped(char *at, const char *from, const char *end)
{
    for (; end - from >= 2 * LINE_BYTES; from += LINE_BYTES)
        at = write_escaped_line(at, from);
    while (end - from >= STRETCH) {
        Stretch bytes = load(from);
        memcpy(at, &bytes, sizeof bytes);
        size_t plain = first_set(needs_escape(bytes));
        at += plain;
        from += plain;
        if (plain < STRETCH)
            at = write_json_byte(at, (unsigned char)*from++);
    }
    while (from < end)
        at = write_json_byte(at, (unsigned char)*from++);
    return at;
}

void add_json_string(Buffer *out, Text text)
{
    buffer_add_byte(out, '"');
    for (size_t done = 0; done < text.size; done += PIECE_BYTES) {
        size_t size = Py_MIN(text.size - done, PIECE_BYTES);
        char *at = buffer_room(out, MAX_ESCAPE_BYTES * size);
        if (at)
            buffer_used(out, write_escaped(at, text.data + done, text.data + done + size));
    }
    buffer_add_byte(out, '"');
}
