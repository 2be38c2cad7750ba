/* What regroup.c and ungroup.c share. docs/pages.md specifies the regrouped form, and has the words for its parts. */
#include "native.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>

#define PAGE_BYTES 8192
#define HEADER_BYTES 24
#define POINTER_BYTES 4
#define WORD_BYTES 8
#define MAX_SPECIAL_BYTES 16
#define TID_BYTES 6
/* Where a heap tuple has the number of its own line pointer, unless it has been updated. */
#define OWN_NUMBER_AT 16
#define TOAST_POINTER_BYTES 18

#define MAX_SHAPES 15
#define MAX_FIELDS 64
#define MAX_WIDTH 256
#define REST_LENGTH_BYTES 2
#define TAIL_STREAMS 6

enum { POINTERS, PADDING, OTHER_BYTES, HOLE_BYTES, RESTS, FIRST_TAILS, STREAMS = FIRST_TAILS + TAIL_STREAMS };
enum { PAGES, OFFSETS, HOLES, TIDS, FIRST_SHAPE, MAX_TABLES = FIRST_SHAPE + MAX_SHAPES };
/* A row of PAGES is the number of other bytes before the page, the page's header, and its special space. */
enum { PAGE_ROW_HEADER = 4, PAGE_ROW_SPECIAL = PAGE_ROW_HEADER + HEADER_BYTES };
static const unsigned FIXED_WIDTHS[FIRST_SHAPE] = {PAGE_ROW_SPECIAL + MAX_SPECIAL_BYTES, 2, 6, TID_BYTES};

enum { CONSTANT, PLAIN, DIFFERENCES, KEYED_DIFFERENCES };
/* Where a line pointer's tuple lies. */
enum { BELOW_MAIN_RUN, BELOW_SIDE_RUN, AT_OFFSET };
enum { IS_NUMBERED = 1, ENDS_IN_TIDS = 2 };

typedef unsigned char byte;

typedef struct {
    byte alignment, width;
    /* 0 for a field of fixed length. Otherwise it is a varlena, and this counts from 1 among the streams of tails. */
    byte tails;
} Field;

typedef struct {
    unsigned flags, count, width;
    /* The length of the tuples that are nothing but one fixed field of whole words, or 0. They take a quick path. */
    unsigned whole_bytes;
    Field fields[MAX_FIELDS];
} Shape;

typedef struct {
    unsigned lower, upper, special;
} Bounds;

static inline unsigned aligned(unsigned offset, unsigned alignment) { return (offset + alignment - 1) & -alignment; }
static inline size_t smaller(size_t one, size_t other) { return one < other ? one : other; }

static inline void put_number(byte *to, uint64_t number, size_t count)
{
    number = htole64(number);
    memcpy(to, &number, count);
}

/* Whether a page with this header can be regrouped, as far as the header shows. */
static inline bool read_bounds(const byte *header, Bounds *bounds)
{
    unsigned lower = number_at(header + 12, 2), upper = number_at(header + 14, 2), special = number_at(header + 16, 2);

    *bounds = (Bounds){lower, upper, special};
    return HEADER_BYTES <= lower && lower <= upper && upper <= special && special <= PAGE_BYTES &&
           special >= PAGE_BYTES - MAX_SPECIAL_BYTES && lower % POINTER_BYTES == 0 &&
           (upper | special) % WORD_BYTES == 0;
}

/* The length of a varlena, given its first four bytes. */
static inline unsigned varlena_bytes(uint32_t header)
{
    return !(header & 1) ? header >> 2 : (byte)header == 1 ? TOAST_POINTER_BYTES : (byte)header >> 1;
}

/* Reads the list of shapes, and gives its length in bytes, or 0 if it is wrong. */
static inline size_t read_shapes(const byte *data, size_t size, Shape *shapes, unsigned *count)
{
    size_t at = 1;

    if (size < 1 || (*count = data[0]) > MAX_SHAPES)
        return 0;
    for (Shape *shape = shapes; shape < shapes + *count; shape++) {
        if (size - at < 2 || data[at + 1] > MAX_FIELDS || size - at - 2 < data[at + 1] * sizeof(Field))
            return 0;
        shape->flags = data[at], shape->count = data[at + 1], shape->width = REST_LENGTH_BYTES;
        memcpy(shape->fields, data + at + 2, shape->count * sizeof(Field));
        at += 2 + shape->count * sizeof(Field);
        for (const Field *field = shape->fields; field < shape->fields + shape->count; field++) {
            if (field->alignment > WORD_BYTES || __builtin_popcount(field->alignment) != 1 || field->width == 0 ||
                field->tails > TAIL_STREAMS)
                return 0;
            shape->width += field->width;
        }
        if (shape->width > MAX_WIDTH || shape->flags > (IS_NUMBERED | ENDS_IN_TIDS))
            return 0;
        unsigned fixed_bytes = shape->count && !shape->fields[0].tails ? shape->fields[0].width : 0;
        if (shape->flags & IS_NUMBERED && fixed_bytes <= OWN_NUMBER_AT)
            return 0;
        shape->whole_bytes = shape->count == 1 && fixed_bytes % WORD_BYTES == 0 ? fixed_bytes : 0;
    }
    return at;
}

/* Vectors of this size are single registers on both x86-64 and ARM64, and each interleaving is one instruction. */
#define LANES 16
/* Rows become columns in tiles of this many, which give each column a whole cache line. */
#define TILE_ROWS 64
typedef byte Vector __attribute__((vector_size(LANES), aligned(1), may_alias));

#ifdef __clang__
#define SHUFFLE(one, other, ...) __builtin_shufflevector(one, other, __VA_ARGS__)
#else
#define SHUFFLE(one, other, ...) __builtin_shuffle(one, other, (Vector){__VA_ARGS__})
#endif

static inline __attribute__((always_inline)) void transpose(Vector square[LANES])
{
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        Vector mixed[LANES];
#pragma GCC unroll 8
        for (int at = 0; at < LANES / 2; at++) {
            Vector one = square[at], other = square[at + LANES / 2];
            mixed[2 * at] = SHUFFLE(one, other, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            mixed[2 * at + 1] = SHUFFLE(one, other, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
#pragma GCC unroll 16
        for (int at = 0; at < LANES; at++)
            square[at] = mixed[at];
    }
}

/* Copies whole vectors, and at least one. So both sides need that many spare bytes after them. */
static inline void copy_over(byte *to, const byte *from, size_t count)
{
    size_t done = 0;

    do {
        *(Vector *)(to + done) = *(const Vector *)(from + done);
        /* This keeps the compiler from making a call of the loop, which would cost more than the few bytes do. */
        __asm__("" : "+r"(done));
    } while ((done += LANES) < count);
}

/* columns.c. `key` is another column, or NULL where each byte is taken from the one before it. */
void take_differences(byte *column, const byte *key, size_t rows);
void undo_differences(byte *column, const byte *key, size_t rows);
/* Chooses how each column that varies is stored, sets its two bytes in `codes`, and gives its entropy in `bits`. */
void choose_codes(byte *const *columns, unsigned width, size_t rows, byte *codes, float *bits);
