/* Puts pages together again from their regrouped form. That may be damaged in any way, so every length is checked. */
#include "regrouped.h"

#define SPARE_BYTES (MAX_WIDTH + 2 * LANES)

typedef struct {
    const byte *at, *end;
} Stream;

/* Gives a table's rows one by one, from a tile that is refilled from the columns. */
typedef struct {
    const byte *row, *rows_end;
    size_t row_bytes, rows, next_row;
    unsigned width;
    byte *tile;
    /* NULL for a constant column. */
    byte *columns[MAX_WIDTH];
    byte constants[MAX_WIDTH];
} Table;

typedef struct {
    Shape shapes[MAX_SHAPES];
    unsigned shape_count;
    Stream streams[STREAMS];
    Table tables[MAX_TABLES];
    _Alignas(16) byte page[PAGE_BYTES + SPARE_BYTES];
    byte tiles[MAX_TABLES * TILE_ROWS * MAX_WIDTH + SPARE_BYTES];
} Ungrouper;

static inline const byte *take(Stream *stream, size_t count)
{
    if ((size_t)(stream->end - stream->at) < count)
        return NULL;
    stream->at += count;
    return stream->at - count;
}

/* Copies bytes of a stream, and may change the vector's worth of bytes after them. */
static inline bool take_into(Stream *stream, byte *to, size_t count)
{
    const byte *from = take(stream, count);

    if (from != NULL)
        copy_over(to, from, count);
    return from != NULL;
}

static bool take_exactly(Stream *stream, byte *to, size_t count)
{
    const byte *from = take(stream, count);

    if (from != NULL)
        memcpy(to, from, count);
    return from != NULL;
}

static __attribute__((noinline)) bool refill(Table *table)
{
    size_t rows = smaller(table->rows - table->next_row, TILE_ROWS), row_bytes = table->row_bytes;

    for (unsigned first = 0; rows && first < table->width; first += LANES) {
        static const byte zeros[TILE_ROWS];
        const byte *lines[LANES];
        Vector constants = *(Vector *)(table->constants + first), square[LANES];
        bool varies = false;

        for (unsigned lane = 0; lane < LANES; lane++) {
            const byte *column = table->columns[first + lane];
            lines[lane] = column ? column + table->next_row : zeros, varies |= column != NULL;
        }
        /* Where all columns are constant, the tile has them from its first filling. */
        for (size_t row = 0; row < rows && (varies || table->next_row == 0); row += LANES) {
            byte *to = table->tile + row * row_bytes + first;

            for (unsigned lane = 0; lane < LANES; lane++)
                square[lane] = *(const Vector *)(lines[lane] + row);
            transpose(square);
            for (unsigned lane = 0; lane < LANES; lane++)
                *(Vector *)(to + lane * row_bytes) = square[lane] | constants;
        }
    }
    table->next_row += rows;
    table->row = table->tile, table->rows_end = table->tile + rows * row_bytes;
    return rows != 0;
}

static inline const byte *next_row(Table *table)
{
    if (table->row == table->rows_end && !refill(table))
        return NULL;
    table->row += table->row_bytes;
    return table->row - table->row_bytes;
}

/* Finds a table's columns in `body`, and turns differences back into values there. */
static bool open_table(Table *table, Stream *directory, Stream *body)
{
    const byte *entry = take(directory, 4 + 2 * table->width);

    table->rows = number_at(entry, 4);
    for (unsigned number = 0; number < table->width; number++) {
        unsigned code = entry[4 + 2 * number], argument = entry[5 + 2 * number];
        byte *key = code == KEYED_DIFFERENCES && argument < number ? table->columns[argument] : NULL;

        if (code == CONSTANT) {
            table->constants[number] = argument;
            continue;
        }
        if (code > KEYED_DIFFERENCES || (code == KEYED_DIFFERENCES && key == NULL))
            return false;
        if ((table->columns[number] = (byte *)take(body, table->rows)) == NULL)
            return false;
        if (code != PLAIN)
            undo_differences(table->columns[number], key, table->rows);
    }
    return true;
}

static bool open_all(Ungrouper *self, byte *data, size_t size)
{
    size_t shapes_bytes = read_shapes(data, size, self->shapes, &self->shape_count), entries_bytes = 4 * STREAMS;
    Stream body = {data + shapes_bytes, data + size};
    byte *tile = self->tiles;

    if (shapes_bytes == 0)
        return false;
    for (unsigned index = 0; index < FIRST_SHAPE + self->shape_count; index++) {
        Table *table = &self->tables[index];

        table->width = index < FIRST_SHAPE ? FIXED_WIDTHS[index] : self->shapes[index - FIRST_SHAPE].width;
        table->row_bytes = aligned(table->width, LANES);
        table->tile = tile, tile += TILE_ROWS * table->row_bytes;
        entries_bytes += 4 + 2 * table->width;
    }
    if (take(&body, entries_bytes) == NULL)
        return false;
    Stream directory = {body.at - entries_bytes, body.at};
    for (Stream *stream = self->streams; stream < self->streams + STREAMS; stream++) {
        if ((stream->at = take(&body, number_at(take(&directory, 4), 4))) == NULL)
            return false;
        stream->end = body.at;
    }
    for (unsigned index = 0; index < FIRST_SHAPE + self->shape_count; index++)
        if (!open_table(&self->tables[index], &directory, &body))
            return false;
    return body.at == body.end;
}

/* Builds a tuple from its row, the streams and the TIDs, with its padding. Gives its length, or 0 if it cannot be. */
static inline unsigned build_tuple(Ungrouper *self, const Shape *shape, const byte *row, byte *tuple)
{
    unsigned at = 0;

    for (const Field *field = shape->fields; field < shape->fields + shape->count; field++) {
        unsigned width = field->width, size = width;
        bool is_long = field->tails && !(row[0] & 1);

        if (field->alignment > 1 || is_long) {
            put_number(tuple + at, 0, WORD_BYTES);
            at = aligned(aligned(at, field->alignment), is_long ? 4 : 1);
        }
        copy_over(tuple + at, row, width);
        if (field->tails) {
            Stream *tails = &self->streams[FIRST_TAILS + field->tails - 1];
            uint32_t header = number_at(row, 4);

            if (is_long && width < 4)
                header = (header & ((1U << 8 * width) - 1)) | (uint32_t)(number_at(tails->at, 4) << 8 * width);
            size = varlena_bytes(header);
            if (at + size > PAGE_BYTES || (size > width && !take_into(tails, tuple + at + width, size - width)))
                return 0;
        }
        if ((at += size) > PAGE_BYTES)
            return 0;
        row += width;
    }
    unsigned length = at + number_at(row, REST_LENGTH_BYTES);
    if (length > PAGE_BYTES)
        return 0;
    if (shape->flags & ENDS_IN_TIDS)
        for (; length - at >= TID_BYTES; at += TID_BYTES) {
            if ((row = next_row(&self->tables[TIDS])) == NULL)
                return 0;
            memcpy(tuple + at, row, WORD_BYTES);
        }
    if (at < length && !take_into(&self->streams[RESTS], tuple + at, length - at))
        return 0;
    if (length % WORD_BYTES && !take_into(&self->streams[PADDING], tuple + length, -length % WORD_BYTES))
        return 0;
    return length;
}

static inline bool take_offset(Ungrouper *self, unsigned *offset)
{
    const byte *row = next_row(&self->tables[OFFSETS]);

    if (row != NULL)
        *offset = number_at(row, 2);
    return row != NULL;
}

/* Copies a row that is a whole tuple. The last vector overlaps the one before, so that the tuple above is untouched. */
static inline void put_whole(byte *tuple, const byte *row, unsigned length)
{
    if (length == WORD_BYTES) {
        memcpy(tuple, row, WORD_BYTES);
        return;
    }
    if (length > LANES)
        copy_over(tuple, row, length - LANES);
    *(Vector *)(tuple + length - LANES) = *(const Vector *)(row + length - LANES);
}

/* The quick way for the tuples after line pointer `number` that are whole and have its code. Gives how many it put. */
static inline unsigned put_alike(byte *page, Table *table, bool is_numbered, const byte *codes, unsigned number,
                                 unsigned count)
{
    byte *pointers = page + HEADER_BYTES, code = codes[number - 1];
    uint32_t bits = number_at(pointers + (number - 1) * POINTER_BYTES, POINTER_BYTES), first = number;
    unsigned length = table->width - REST_LENGTH_BYTES, offset = bits & 0x7FFF;
    const byte *row = table->row, *rows_end = table->rows_end;

    for (size_t row_bytes = table->row_bytes; number < count && row < rows_end && offset >= length; row += row_bytes) {
        if (codes[number] != code || number_at(row + length, REST_LENGTH_BYTES))
            break;
        put_whole(page + (offset -= length), row, length);
        put_number(pointers + number++ * POINTER_BYTES, bits -= length, POINTER_BYTES);
        if (is_numbered)
            page[offset + OWN_NUMBER_AT] = row[OWN_NUMBER_AT] + number;
    }
    table->row = row;
    return number - first;
}

static bool put_tuples(Ungrouper *self, Bounds bounds)
{
    unsigned count = (bounds.lower - HEADER_BYTES) / POINTER_BYTES, main_run = bounds.special, side_run = 0;
    const byte *codes = take(&self->streams[POINTERS], count);
    byte built[PAGE_BYTES + SPARE_BYTES];

    for (unsigned index = 0; codes != NULL && index < count; index++) {
        unsigned code = codes[index], number = code & 15, place = code >> 4 & 3, offset = 0;

        if (number > self->shape_count || (place >= AT_OFFSET && !take_offset(self, &offset)))
            return false;
        byte *pointer = self->page + HEADER_BYTES + index * POINTER_BYTES;
        if (number == 0) {
            put_number(pointer, offset | code >> 6 << 15, POINTER_BYTES);
            continue;
        }
        const Shape *shape = &self->shapes[number - 1];
        Table *table = &self->tables[FIRST_SHAPE + number - 1];
        const byte *row = next_row(table);
        if (row == NULL)
            return false;

        bool is_whole = shape->whole_bytes && !number_at(row + shape->whole_bytes, REST_LENGTH_BYTES);
        unsigned length = is_whole ? shape->whole_bytes : build_tuple(self, shape, row, built);
        unsigned room = aligned(length, WORD_BYTES);
        if (place == BELOW_MAIN_RUN)
            offset = main_run -= room;
        else
            offset = side_run = place == BELOW_SIDE_RUN ? side_run - room : offset * WORD_BYTES;
        if (length == 0 || offset > PAGE_BYTES - room)
            return false;
        if (is_whole)
            put_whole(self->page + offset, row, length);
        else
            memcpy(self->page + offset, built, room);
        if (shape->flags & IS_NUMBERED)
            self->page[offset + OWN_NUMBER_AT] = row[OWN_NUMBER_AT] + index + 1;
        put_number(pointer, offset | code >> 6 << 15 | length << 17, POINTER_BYTES);
        if (is_whole && place == BELOW_MAIN_RUN) {
            unsigned alike = put_alike(self->page, table, shape->flags & IS_NUMBERED, codes, index + 1, count);
            index += alike, main_run -= alike * length;
        }
    }
    return codes != NULL;
}

static bool put_hole(Ungrouper *self, Bounds bounds)
{
    unsigned bottom = aligned(bounds.lower, WORD_BYTES), top = bounds.upper;
    byte *page = self->page;

    if (!take_exactly(&self->streams[PADDING], page + bounds.lower, bottom - bounds.lower))
        return false;
    while (top > bottom) {
        const byte *step = next_row(&self->tables[HOLES]);
        if (step == NULL)
            return false;
        unsigned literal = number_at(step, 2) * WORD_BYTES, count = number_at(step + 2, 2) * WORD_BYTES,
                 distance = number_at(step + 4, 2) * WORD_BYTES;

        if (literal + count > top - bottom || !take_exactly(&self->streams[HOLE_BYTES], page + top - literal, literal))
            return false;
        top -= literal;
        unsigned end = count ? top - count : bottom;
        if (top + distance > PAGE_BYTES)
            return false;
        if (distance == 0)
            memset(page + end, 0, top - end);
        else
            for (; top > end; top -= WORD_BYTES)
                memcpy(page + top - WORD_BYTES, page + top - WORD_BYTES + distance, WORD_BYTES);
        top = end;
    }
    return true;
}

/* Where the result goes, or what it is compared with. */
typedef struct {
    Stream bytes;
    bool compares;
} Result;

static bool give(Result *result, const byte *from, size_t count)
{
    byte *to = (byte *)take(&result->bytes, count);

    if (from == NULL || to == NULL)
        return false;
    return result->compares ? memcmp(to, from, count) == 0 : memcpy(to, from, count) != NULL;
}

static bool put_pages(Ungrouper *self, Result *result)
{
    Stream *others = &self->streams[OTHER_BYTES];
    Bounds bounds;

    for (const byte *row; (row = next_row(&self->tables[PAGES])) != NULL;) {
        size_t other_bytes = number_at(row, PAGE_ROW_HEADER);

        if (!give(result, take(others, other_bytes), other_bytes) || !read_bounds(row + PAGE_ROW_HEADER, &bounds))
            return false;
        memcpy(self->page, row + PAGE_ROW_HEADER, HEADER_BYTES);
        memcpy(self->page + bounds.special, row + PAGE_ROW_SPECIAL, MAX_SPECIAL_BYTES);
        if (!put_tuples(self, bounds) || !put_hole(self, bounds) || !give(result, self->page, PAGE_BYTES))
            return false;
    }
    return give(result, others->at, others->end - others->at) && result->bytes.at == result->bytes.end;
}

/* Gives 1 if all is well, 0 if not, and -1 with an exception set. */
static int ungroup_into(const Py_buffer *form, Py_ssize_t size, Result result)
{
    bool is_well;

    /* The loops read whole vectors. */
    if (size < 0 || size > form->len - LANES) {
        PyErr_SetString(PyExc_ValueError, "the buffer has no spare bytes after the regrouped form");
        return -1;
    }
    Ungrouper *self = malloc(sizeof *self);
    if (self == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    Py_BEGIN_ALLOW_THREADS
    memset(self, 0, offsetof(Ungrouper, tiles));
    is_well = open_all(self, form->buf, size) && put_pages(self, &result);
    free(self);
    Py_END_ALLOW_THREADS
    return is_well;
}

static PyObject *ungroup(PyObject *module, PyObject *args)
{
    Py_buffer form;
    Py_ssize_t size, content_bytes;
    int outcome = -1;

    if (!PyArg_ParseTuple(args, "w*nn", &form, &size, &content_bytes))
        return NULL;
    PyObject *content = PyBytes_FromStringAndSize(NULL, content_bytes);
    if (content != NULL) {
        byte *start = (byte *)PyBytes_AsString(content);
        outcome = ungroup_into(&form, size, (Result){{start, start + content_bytes}, false});
    }
    PyBuffer_Release(&form);
    if (outcome == 1)
        return content;
    Py_XDECREF(content);
    return outcome == 0 ? Py_NewRef(Py_None) : NULL;
}

static PyObject *ungroups_to(PyObject *module, PyObject *args)
{
    Py_buffer form, content;
    Py_ssize_t size;

    if (!PyArg_ParseTuple(args, "w*ny*", &form, &size, &content))
        return NULL;
    int outcome = ungroup_into(&form, size, (Result){{content.buf, (byte *)content.buf + content.len}, true});
    PyBuffer_Release(&form), PyBuffer_Release(&content);
    return outcome < 0 ? NULL : PyBool_FromLong(outcome);
}

PyMethodDef ungroup_functions[] = {
    {"ungroup", ungroup, METH_VARARGS, NULL},
    {"ungroups_to", ungroups_to, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
