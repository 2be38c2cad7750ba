/* Takes pages apart into tables and streams, and turns the tables' rows into columns. ungroup.c undoes it. */
#include "regrouped.h"

/* In a tar, a page starts at a multiple of this. */
#define STEP_BYTES 512
#define SIZE_AND_VERSION 0x2004
#define PAGE_WORDS (PAGE_BYTES / WORD_BYTES)
#define SPARE_BYTES (MAX_WIDTH + LANES)
#define STREAM_CHUNK_BYTES (4 * PAGE_BYTES)
#define POOL_SPARE_BYTES (STREAM_CHUNK_BYTES + TILE_ROWS * MAX_WIDTH)
#define HOLE_HASH_BITS 11

/* A shape with one of these signatures takes any heap tuple, or any tuple, that it fits. */
enum { ANY_HEAP_TUPLE, ANY_TUPLE };
enum { OF_HEAP = 2, OF_INDEX, OF_POSTING_LIST, KIND_MASK = 0xFF };

typedef struct Chunk {
    struct Chunk *next;
    size_t used_bytes;
    byte bytes[];
} Chunk;

/* A stream, or the rows of a table. How large each will be is not known, so all grow in chunks from one pool. */
typedef struct {
    Chunk *first, *last;
    byte *at, *end;
    /* Of a table's rows; 0 for a stream. A table's chunk is one tile. */
    unsigned width;
    /* Not 0 for each column in which a row differs from the first. */
    byte varies[MAX_WIDTH];
} Pile;

typedef struct {
    Shape shapes[MAX_SHAPES];
    uint64_t signatures[MAX_SHAPES];
    unsigned shape_count;
    Pile streams[STREAMS], tables[MAX_TABLES];
    byte *pool, *pool_end;
    bool has_failed;
    _Alignas(64) byte page[PAGE_BYTES + SPARE_BYTES];
} Regrouper;

static void end_chunk(Pile *pile)
{
    Chunk *chunk = pile->last;
    unsigned width = pile->width;

    if (chunk == NULL)
        return;
    size_t used_bytes = chunk->used_bytes = pile->at - chunk->bytes;
    for (unsigned column = 0; column < width; column += LANES) {
        Vector first = *(Vector *)(pile->first->bytes + column), differs = *(Vector *)(pile->varies + column);
#pragma GCC unroll 4
        for (size_t at = column; at < used_bytes; at += width)
            differs |= *(Vector *)(chunk->bytes + at) ^ first;
        *(Vector *)(pile->varies + column) = differs;
    }
}

static __attribute__((noinline)) void grow(Regrouper *self, Pile *pile)
{
    size_t room = pile->width ? TILE_ROWS * pile->width : STREAM_CHUNK_BYTES;
    Chunk *chunk = (Chunk *)self->pool;

    end_chunk(pile);
    /* Once the pool is used up, all piles write over each other in its spare end, and the result is thrown away. */
    if (self->pool + sizeof(Chunk) + room + SPARE_BYTES > self->pool_end)
        self->has_failed = true;
    else
        self->pool += sizeof(Chunk) + room + SPARE_BYTES;
    *(pile->last ? &pile->last->next : &pile->first) = chunk;
    chunk->next = NULL;
    pile->last = chunk, pile->at = chunk->bytes, pile->end = chunk->bytes + room;
}

/* Where up to a page of further bytes can go. They count once `at` has been moved past them. */
static inline byte *room_in(Regrouper *self, Pile *pile, size_t count)
{
    if ((size_t)(pile->end - pile->at) < count || pile->at == NULL)
        grow(self, pile);
    return pile->at;
}

static inline byte *new_row(Regrouper *self, unsigned table)
{
    Pile *pile = &self->tables[table];
    byte *row = room_in(self, pile, pile->width);

    pile->at = row + pile->width;
    return row;
}

/* Adds bytes of the page to a stream. */
static inline void append(Regrouper *self, unsigned stream, const byte *from, size_t count)
{
    Pile *pile = &self->streams[stream];
    byte *to = room_in(self, pile, count);

    pile->at = to + count;
    copy_over(to, from, count);
}

static void append_other_bytes(Regrouper *self, const byte *from, size_t count)
{
    Pile *pile = &self->streams[OTHER_BYTES];

    for (size_t done = 0, step; done < count; done += step, pile->at += step) {
        step = smaller(count - done, PAGE_BYTES);
        memcpy(room_in(self, pile, step), from + done, step);
    }
}

typedef struct {
    unsigned offset, flags, length;
} Pointer;

static inline Pointer pointer_at(const byte *at)
{
    uint32_t bits = number_at(at, POINTER_BYTES);

    return (Pointer){bits & 0x7FFF, bits >> 15 & 3, bits >> 17};
}

/* Whether the tuples fill the page from pd_upper to pd_special exactly, so that no byte there would be lost. */
static bool is_regular(const byte *page, Bounds *bounds)
{
    /* Each tuple outside the main run flips the bits of its two ends. If the tuples adjoin, the inner ones cancel. */
    uint64_t ends[PAGE_WORDS / 64 + 1] = {0}, unmatched = 0;
#define FLIP(offset) (ends[(offset) / WORD_BYTES / 64] ^= 1ULL << (offset) / WORD_BYTES % 64)

    if (number_at(page + 18, 2) != SIZE_AND_VERSION || !read_bounds(page, bounds))
        return false;
    unsigned run = bounds->special, other_bytes = 0;
    for (unsigned at = HEADER_BYTES; at < bounds->lower; at += POINTER_BYTES) {
        Pointer pointer = pointer_at(page + at);
        unsigned end = pointer.offset + aligned(pointer.length, WORD_BYTES);

        if (pointer.length == 0)
            continue;
        if (end == run)
            run = pointer.offset;
        else if (end > PAGE_BYTES || pointer.offset % WORD_BYTES)
            return false;
        else
            FLIP(pointer.offset), FLIP(end), other_bytes += end - pointer.offset;
    }
    FLIP(bounds->upper), FLIP(run);
    for (size_t index = 0; index < Py_ARRAY_LENGTH(ends); index++)
        unmatched |= ends[index];
    return !unmatched && bounds->upper + other_bytes == run;
}

/* Tuples with one signature are likely to have the same fields. Its lowest byte is their kind. */
static inline uint64_t signature_of(const byte *tuple, unsigned special)
{
    enum { ATTRIBUTES = 0x7FF, HAS_NULLS = 1, NULLS_AT = 23 };
    enum { SIZE = 0x1FFF, IS_POSTING = 0x2000, HAS_VARLENAS = 0x4000 };

    if (special == PAGE_BYTES) {
        uint64_t attributes = number_at(tuple + 18, 2) & ATTRIBUTES, nulls = 0;

        if (tuple[20] & HAS_NULLS)
            for (unsigned at = 0; at < smaller(aligned(attributes, 8) / 8, 32); at++)
                nulls = (nulls + tuple[NULLS_AT + at] + 1) * 0x9E3779B1;
        return OF_HEAP | attributes << 8 | nulls << 20;
    }
    uint64_t info = number_at(tuple + 6, 2);
    /* A posting list has the length of its key where another tuple has a block number. */
    if (info & IS_POSTING && number_at(tuple + 4, 2) & IS_POSTING)
        return OF_POSTING_LIST | number_at(tuple + 2, 2) << 8;
    return OF_INDEX | (info & HAS_VARLENAS ? info & ~SIZE : info) << 8;
}

/* Moves `at` to the next multiple. False if the bytes that it passes are not zeros, as padding is. */
static inline bool skip_padding(const byte *tuple, unsigned *at, unsigned alignment)
{
    unsigned count = aligned(*at, alignment) - *at;
    uint64_t padding = number_at(tuple + *at, WORD_BYTES) & ((1ULL << 8 * count) - 1);

    *at += count;
    return padding == 0;
}

/* The part of a varlena that its row has no room for. */
typedef struct {
    unsigned stream, start, count;
} Tail;

/* Adds the tuple to the shape's table, unless its fields do not lie as the shape says. */
static inline bool try_shape(Regrouper *self, unsigned index, const byte *tuple, unsigned length, unsigned number)
{
    const Shape *shape = &self->shapes[index];
    Pile *table = &self->tables[FIRST_SHAPE + index];
    byte *row = room_in(self, table, shape->width), *to = row;
    Tail tails[MAX_FIELDS], *tail = tails;
    unsigned at = 0;

    for (const Field *field = shape->fields; field < shape->fields + shape->count; field++) {
        unsigned width = field->width, size = width;

        if (field->alignment > 1 && !skip_padding(tuple, &at, field->alignment))
            return false;
        if (field->tails) {
            /* A varlena with a long header is aligned, and starts with an even byte. */
            if (!(tuple[at] & 1) && (!skip_padding(tuple, &at, 4) || tuple[at] & 1))
                return false;
            size = varlena_bytes(number_at(tuple + at, 4));
            if (size < 4 && !(tuple[at] & 1))
                return false;
        }
        if (at + size > length)
            return false;
        copy_over(to, tuple + at, width);
        if (size > width)
            *tail++ = (Tail){FIRST_TAILS + field->tails - 1, at + width, size - width};
        else
            for (unsigned blank = size; blank < width; blank += LANES)
                *(Vector *)(to + blank) = (Vector){0};
        to += width, at += size;
    }
    put_number(to, length - at, REST_LENGTH_BYTES);
    if (shape->flags & IS_NUMBERED)
        row[OWN_NUMBER_AT] = tuple[OWN_NUMBER_AT] - number;
    table->at = to + REST_LENGTH_BYTES;
    for (const Tail *each = tails; each < tail; each++)
        append(self, each->stream, tuple + each->start, each->count);
    if (shape->flags & ENDS_IN_TIDS)
        for (; length - at >= TID_BYTES; at += TID_BYTES)
            memcpy(new_row(self, TIDS), tuple + at, WORD_BYTES);
    if (at < length)
        append(self, RESTS, tuple + at, length - at);
    if (length % WORD_BYTES)
        append(self, PADDING, tuple + length, -length % WORD_BYTES);
    return true;
}

/* Gives the number of the shape that has taken the tuple, counted from 1. */
static inline unsigned take_tuple(Regrouper *self, Pointer pointer, unsigned special, unsigned number)
{
    const byte *tuple = self->page + pointer.offset;
    uint64_t signature = signature_of(tuple, special);

    for (unsigned index = 0; index < self->shape_count; index++) {
        uint64_t wanted = self->signatures[index];

        if ((wanted == signature || wanted == ANY_TUPLE || (wanted == ANY_HEAP_TUPLE && special == PAGE_BYTES)) &&
            try_shape(self, index, tuple, pointer.length, number))
            return index + 1;
    }
    self->has_failed = true;
    return 0;
}

/* Most tuples of narrow tables and indexes are like the one before, and lie just below it. Gives how many it took. */
static inline unsigned take_alike(Regrouper *self, Pile *table, bool is_numbered, unsigned number, Bounds bounds)
{
    const byte *page = self->page, *next = page + HEADER_BYTES + number * POINTER_BYTES, *end = page + bounds.lower;
    uint32_t bits = number_at(next - POINTER_BYTES, POINTER_BYTES), length = bits >> 17, first = number;
    const byte *tuple = page + (bits & 0x7FFF);
    uint64_t signature = signature_of(tuple, bounds.special);
    byte *row = table->at, *rows_end = table->end;

    for (; next < end && row < rows_end; next += POINTER_BYTES, row += length + REST_LENGTH_BYTES) {
        if (number_at(next, POINTER_BYTES) != (bits -= length))
            break;
        if (signature_of(tuple -= length, bounds.special) != signature)
            break;
        copy_over(row, tuple, length);
        put_number(row + length, 0, REST_LENGTH_BYTES);
        number++;
        if (is_numbered)
            row[OWN_NUMBER_AT] = tuple[OWN_NUMBER_AT] - number;
    }
    table->at = row;
    return number - first;
}

static void take_tuples(Regrouper *self, Bounds bounds)
{
    unsigned count = (bounds.lower - HEADER_BYTES) / POINTER_BYTES, main_run = bounds.special, side_run = 0;
    byte *codes = room_in(self, &self->streams[POINTERS], count);

    self->streams[POINTERS].at += count;
    for (unsigned index = 0; index < count; index++) {
        Pointer pointer = pointer_at(self->page + HEADER_BYTES + index * POINTER_BYTES);
        unsigned end = pointer.offset + aligned(pointer.length, WORD_BYTES), place, shape = 0;

        if (pointer.length == 0) {
            if ((place = pointer.offset ? AT_OFFSET : BELOW_MAIN_RUN))
                put_number(new_row(self, OFFSETS), pointer.offset, 2);
        } else {
            shape = take_tuple(self, pointer, bounds.special, index + 1);
            place = end == main_run ? BELOW_MAIN_RUN : end == side_run ? BELOW_SIDE_RUN : AT_OFFSET;
            if (place == BELOW_MAIN_RUN)
                main_run = pointer.offset;
            else
                side_run = pointer.offset;
            if (place == AT_OFFSET)
                put_number(new_row(self, OFFSETS), pointer.offset / WORD_BYTES, 2);
        }
        codes[index] = pointer.flags << 6 | place << 4 | shape;
        if (shape && place == BELOW_MAIN_RUN && pointer.length == self->shapes[shape - 1].whole_bytes) {
            bool is_numbered = self->shapes[shape - 1].flags & IS_NUMBERED;
            unsigned alike = take_alike(self, &self->tables[FIRST_SHAPE + shape - 1], is_numbered, index + 1, bounds);

            memset(codes + index + 1, codes[index], alike);
            index += alike, main_run -= alike * pointer.length;
        }
    }
}

typedef uint64_t Word __attribute__((may_alias));

static inline unsigned hash_of_pair(const Word *pair)
{
    return (pair[0] + (pair[1] << 23 | pair[1] >> 41)) * 0x9E3779B97F4A7C15 >> (64 - HOLE_HASH_BITS);
}

/* How many of the words below `top` repeat those that lie `distance` higher, or with no distance, are zeros. */
static inline unsigned repeated_words(const Word *words, unsigned bottom, unsigned top, unsigned distance)
{
    unsigned at = top;

    while (at > bottom && words[at - 1] == (distance ? words[at - 1 + distance] : 0))
        at--;
    return top - at;
}

static void add_hole_step(Regrouper *self, unsigned top, unsigned literal_words, unsigned words, unsigned distance)
{
    append(self, HOLE_BYTES, self->page + (top - literal_words) * WORD_BYTES, literal_words * WORD_BYTES);
    put_number(new_row(self, HOLES), literal_words | words << 16 | (uint64_t)distance << 32, 6);
}

/* Pruning moves tuples up and leaves their old bytes behind, so most of a hole is found higher up in its own page. */
static void take_hole(Regrouper *self, Bounds bounds)
{
    const Word *words = (const Word *)self->page;
    unsigned bottom = aligned(bounds.lower, WORD_BYTES) / WORD_BYTES, top = bounds.upper / WORD_BYTES;
    unsigned at = top, hashed = PAGE_WORDS - 1, last_distance = 0;
    uint16_t pairs[1 << HOLE_HASH_BITS];

    append(self, PADDING, self->page + bounds.lower, bounds.lower % WORD_BYTES);
    while (at >= bottom + 2) {
        unsigned distance = 0, count = repeated_words(words, bottom, at, 0);

        if (count < 2)
            count = repeated_words(words, bottom, at, distance = last_distance);
        if (count < 2) {
            if (hashed == PAGE_WORDS - 1)
                memset(pairs, 0, sizeof pairs);
            for (; hashed >= at; hashed--)
                pairs[hash_of_pair(words + hashed - 1)] = hashed - 1;
            unsigned found = pairs[hash_of_pair(words + at - 2)];
            count = found ? repeated_words(words, bottom, at, distance = found - (at - 2)) : 0;
        }
        if (count < 2) {
            at--;
            continue;
        }
        add_hole_step(self, top, top - at, at - count == bottom ? 0 : count, distance);
        top = at -= count;
        last_distance = distance ? distance : last_distance;
    }
    if (top > bottom)
        add_hole_step(self, top, top == bottom + 1 && !words[bottom] ? 0 : top - bottom, 0, 0);
}

/* Copies the next regular page at or after `*at`, since the loops read past a tuple's end. False if there is none. */
static bool find_page(const byte *data, size_t size, size_t *at, byte *page, Bounds *bounds)
{
    for (; *at + PAGE_BYTES <= size; *at += STEP_BYTES)
        if (number_at(data + *at + 18, 2) == SIZE_AND_VERSION &&
            is_regular(memcpy(page, data + *at, PAGE_BYTES), bounds))
            return true;
    return false;
}

static void take_pages(Regrouper *self, const byte *data, size_t size)
{
    size_t done = 0;
    Bounds bounds;

    for (size_t at = 0; !self->has_failed && find_page(data, size, &at, self->page, &bounds); done = at += PAGE_BYTES) {
        byte *row = memset(new_row(self, PAGES), 0, FIXED_WIDTHS[PAGES]);

        append_other_bytes(self, data + done, at - done);
        put_number(row, at - done, PAGE_ROW_HEADER);
        memcpy(row + PAGE_ROW_HEADER, self->page, HEADER_BYTES);
        memcpy(row + PAGE_ROW_SPECIAL, self->page + bounds.special, PAGE_BYTES - bounds.special);
        take_tuples(self, bounds);
        take_hole(self, bounds);
    }
    append_other_bytes(self, data + done, size - done);
}

static size_t bytes_in(Pile *pile)
{
    size_t count = 0;

    end_chunk(pile);
    for (const Chunk *chunk = pile->first; chunk != NULL; chunk = chunk->next)
        count += chunk->used_bytes;
    return count;
}

/* Copies each column of the table to its place in `columns`, if it has one. */
static void transpose_table(const Pile *table, byte *const *columns)
{
    unsigned width = table->width;
    size_t done = 0;

    for (const Chunk *tile = table->first; tile != NULL; tile = tile->next, done += TILE_ROWS)
        for (unsigned first = 0, rows = tile->used_bytes / width; first < width; first += LANES) {
            Vector lines[LANES][TILE_ROWS / LANES], square[LANES];
            unsigned wanted = 0;

            for (unsigned lane = 0; lane < LANES; lane++)
                wanted |= (columns[first + lane] != NULL) << lane;
            for (unsigned part = 0; wanted && part * LANES < rows; part++) {
                for (unsigned lane = 0; lane < LANES; lane++)
                    square[lane] = *(Vector *)(tile->bytes + (part * LANES + lane) * width + first);
                transpose(square);
                for (unsigned lane = 0; lane < LANES; lane++)
                    lines[lane][part] = square[lane];
            }
            for (; wanted; wanted &= wanted - 1) {
                unsigned lane = __builtin_ctz(wanted);

                if (rows == TILE_ROWS)
                    memcpy(columns[first + lane] + done, lines[lane], TILE_ROWS);
                else
                    memcpy(columns[first + lane] + done, lines[lane], rows);
            }
        }
}

typedef struct {
    size_t end;
    float bits;
} Section;

/* The regrouped form, as it is being written: the directory at `entry`, and the rest at `at`. */
typedef struct {
    byte *start, *entry, *at;
    Section sections[1 + STREAMS + MAX_TABLES * MAX_WIDTH], *section;
} Output;

static void end_section(Output *output, size_t count, float bits)
{
    output->at += count;
    *output->section++ = (Section){output->at - output->start, bits};
}

static void write_stream(Output *output, Pile *stream)
{
    size_t count = bytes_in(stream);
    byte *to = output->at;

    for (const Chunk *chunk = stream->first; chunk != NULL; to += chunk->used_bytes, chunk = chunk->next)
        memcpy(to, chunk->bytes, chunk->used_bytes);
    put_number(output->entry, count, 4);
    output->entry += 4;
    end_section(output, count, -1);
}

static void write_table(Output *output, Pile *table)
{
    unsigned width = table->width;
    size_t rows = bytes_in(table) / width, count = 0;
    byte *varies = table->varies, *columns[MAX_WIDTH] = {NULL}, *codes = output->entry + 4;
    float bits[MAX_WIDTH];

    put_number(output->entry, rows, 4);
    output->entry += 4 + 2 * width;
    for (unsigned number = 0; number < width; number++)
        if (varies[number])
            columns[number] = output->at + rows * count++;
        else
            codes[2 * number] = CONSTANT, codes[2 * number + 1] = rows ? table->first->bytes[number] : 0;
    transpose_table(table, columns);
    choose_codes(columns, width, rows, codes, bits);
    /* A key comes before its column, and must still have its own values when that is done. */
    for (unsigned number = width; number-- > 0;)
        if (codes[2 * number] == DIFFERENCES)
            take_differences(columns[number], NULL, rows);
        else if (codes[2 * number] == KEYED_DIFFERENCES)
            take_differences(columns[number], columns[codes[2 * number + 1]], rows);
    for (unsigned number = 0; number < width; number++)
        if (varies[number])
            end_section(output, rows, bits[number]);
}

static void write_all(Regrouper *self, Output *output, const Py_buffer *shapes)
{
    size_t directory_bytes = shapes->len + 4 * STREAMS;

    for (unsigned index = 0; index < FIRST_SHAPE + self->shape_count; index++)
        directory_bytes += 4 + 2 * self->tables[index].width;
    memcpy(output->start, shapes->buf, shapes->len);
    output->entry = output->start + shapes->len, output->at = output->start, output->section = output->sections;
    end_section(output, directory_bytes, -1);
    for (unsigned index = 0; index < STREAMS; index++)
        write_stream(output, &self->streams[index]);
    for (unsigned index = 0; index < FIRST_SHAPE + self->shape_count; index++)
        write_table(output, &self->tables[index]);
}

static bool prepare(Regrouper *self, const Py_buffer *shapes, const Py_buffer *signatures, const Py_buffer *pool)
{
    if (read_shapes(shapes->buf, shapes->len, self->shapes, &self->shape_count) != (size_t)shapes->len ||
        shapes->len == 0 || (size_t)signatures->len != self->shape_count * sizeof(uint64_t) ||
        pool->len < 2 * POOL_SPARE_BYTES || (uintptr_t)pool->buf % sizeof(Chunk))
        return false;
    memcpy(self->signatures, signatures->buf, signatures->len);
    for (unsigned index = 0; index < FIRST_SHAPE + self->shape_count; index++)
        self->tables[index].width = index < FIRST_SHAPE ? FIXED_WIDTHS[index] : self->shapes[index - FIRST_SHAPE].width;
    /* The directory is smaller than the spare end, so an output of the pool's size has room for all. */
    self->pool = pool->buf, self->pool_end = self->pool + pool->len - POOL_SPARE_BYTES;
    return true;
}

static PyObject *list_sections(const Output *output)
{
    PyObject *list = PyList_New(output->section - output->sections);

    for (const Section *each = output->sections; list != NULL && each < output->section; each++) {
        PyObject *pair = Py_BuildValue("nf", (Py_ssize_t)each->end, each->bits);

        if (pair == NULL || PyList_SetItem(list, each - output->sections, pair) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *regroup(PyObject *module, PyObject *args)
{
    Py_buffer data, shapes, signatures, pool, into;
    PyObject *result = NULL;
    Regrouper self = {0};
    Output output;

    if (!PyArg_ParseTuple(args, "y*y*y*w*w*", &data, &shapes, &signatures, &pool, &into))
        return NULL;
    if (!prepare(&self, &shapes, &signatures, &pool) || into.len < pool.len || data.len > UINT32_MAX)
        PyErr_SetString(PyExc_ValueError, "the shapes or the buffers are wrong");
    else {
        Py_BEGIN_ALLOW_THREADS
        output.start = into.buf;
        take_pages(&self, data.buf, data.len);
        if (!self.has_failed)
            write_all(&self, &output, &shapes);
        Py_END_ALLOW_THREADS
        result = self.has_failed ? PyList_New(0) : list_sections(&output);
    }
    PyBuffer_Release(&data), PyBuffer_Release(&shapes), PyBuffer_Release(&signatures);
    PyBuffer_Release(&pool), PyBuffer_Release(&into);
    return result;
}

static PyObject *sample_tuples(PyObject *module, PyObject *args)
{
    Py_buffer data;
    unsigned short skipped_pages, each_page;
    byte page[PAGE_BYTES + SPARE_BYTES] = {0};
    Bounds bounds;

    if (!PyArg_ParseTuple(args, "y*HH", &data, &skipped_pages, &each_page))
        return NULL;
    PyObject *list = PyList_New(0);
    for (size_t at = 0; list != NULL && find_page(data.buf, data.len, &at, page, &bounds);
         at += (skipped_pages + 1) * PAGE_BYTES) {
        unsigned count = (bounds.lower - HEADER_BYTES) / POINTER_BYTES, taken = 0;

        /* The first tuple of an index's page is unlike the others. */
        for (unsigned index = count / 2; list != NULL && index < count && taken < each_page; index++) {
            Pointer pointer = pointer_at(page + HEADER_BYTES + index * POINTER_BYTES);
            if (pointer.length == 0)
                continue;
            const byte *tuple = page + pointer.offset;
            unsigned long long signature = signature_of(tuple, bounds.special);
            PyObject *pair = Py_BuildValue("Ky#", signature, tuple, (Py_ssize_t)pointer.length);

            if (pair == NULL || PyList_Append(list, pair) < 0)
                Py_CLEAR(list);
            Py_XDECREF(pair);
            taken++;
        }
    }
    PyBuffer_Release(&data);
    return list;
}

PyMethodDef regroup_functions[] = {
    {"regroup", regroup, METH_VARARGS, NULL},
    {"sample_tuples", sample_tuples, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
