#include "tests/fuzz/wire/protobuf.h"

#include <math.h>

#include "base/alloc.h"

enum { VARINT = 0, FIXED64 = 1, COUNTED = 2, FIXED32 = 5, MAX_FIELD_BYTES = 4096 };

/* A field as it lies in a message. `whole` includes its tag. */
typedef struct {
    uint64_t number;
    text_span whole, payload;
    bool is_counted;
} record;

void protobuf_add_section(buf *input, const ProtobufCMessage *message)
{
    uint8_t *bytes = xmalloc(protobuf_c_message_get_packed_size(message) + 1);
    buf_append(input, bytes, protobuf_c_message_pack(message, bytes));
    buf_append_text(input, CUT);
    free(bytes);
}

static uint64_t take_varint(text_span *input)
{
    uint64_t value = 0;
    for (int shift = 0, more = 1; more && shift < 64; shift += 7) {
        uint8_t byte = fuzz_take_byte(input);
        value |= (uint64_t)(byte & 0x7f) << shift;
        more = byte & 0x80;
    }
    return value;
}

static void put_varint(buf *out, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        buf_append_byte(out, (char)(value | 0x80));
    buf_append_byte(out, (char)value);
}

static record take_record(text_span *input)
{
    const char *start = input->data;
    uint64_t tag = take_varint(input), kind = tag & 7;
    uint64_t length = kind == FIXED64 ? 8 : kind == FIXED32 ? 4 : take_varint(input);
    text_span payload = {input->data, kind == VARINT ? 0 : MIN(length, input->length)};
    *input = (text_span){input->data + payload.length, input->length - payload.length};
    return (record){tag >> 3, {start, (size_t)(input->data - start)}, payload, kind == COUNTED};
}

static uint64_t draw_integer(uint64_t *random)
{
    static const uint64_t EDGES[] = {INT32_MAX, UINT32_MAX, UINT32_MAX - 1, INT64_MAX, UINT64_MAX, 1u << 31};
    static const uint32_t BOUNDS[] = {3, 12, 300, 1 << 20};
    return random_below(random, 4) ? random_below(random, BOUNDS[random_below(random, COUNT_OF(BOUNDS))])
                                   : EDGES[random_below(random, COUNT_OF(EDGES))];
}

static void put_number(const ProtobufCFieldDescriptor *field, uint64_t *random, buf *out)
{
    static const float REALS[] = {0, 1, -1, 0.5f, 30, 1e-40f, 9e8f, 1e30f, 3e38f, INFINITY, -INFINITY, NAN};
    uint64_t value = draw_integer(random);
    if (field->type == PROTOBUF_C_TYPE_FLOAT) {
        put_varint(out, field->id << 3 | FIXED32);
        buf_append(out, &REALS[random_below(random, COUNT_OF(REALS))], sizeof(float));
    } else if (field->type == PROTOBUF_C_TYPE_FIXED64) {
        put_varint(out, field->id << 3 | FIXED64);
        buf_append(out, &(uint64_t){value + ID_MARK * random_below(random, 2)}, sizeof(uint64_t));
    } else {
        put_varint(out, field->id << 3 | VARINT);
        put_varint(out, value);
    }
}

/* `old` is the payload that it replaces, or empty. */
static void put_field(const ProtobufCFieldDescriptor *field, text_span old, uint64_t *random, buf *out)
{
    buf payload = {0};
    if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        protobuf_mutate(field->descriptor, old, random, &payload);
    } else if (old.length || field->type == PROTOBUF_C_TYPE_STRING || field->type == PROTOBUF_C_TYPE_BYTES) {
        uint8_t bytes[MAX_FIELD_BYTES];
        size_t length = MIN(old.length, sizeof bytes);
        if (length)
            memcpy(bytes, old.data, length);
        buf_append(&payload, bytes, LLVMFuzzerMutate(bytes, length, MIN(2 * length + 8, sizeof bytes)));
    } else {
        put_number(field, random, out);
        return;
    }
    put_varint(out, field->id << 3 | COUNTED);
    put_varint(out, payload.length);
    buf_append(out, payload.data, payload.length);
    buf_free(&payload);
}

/* Mostly one with fields inside, since those are the most. */
static record pick_record(const ProtobufCMessageDescriptor *type, text_span packed, uint64_t *random)
{
    record chosen = {.whole = {packed.data, 0}};
    for (uint32_t total = 0; packed.length;) {
        record next = take_record(&packed);
        const ProtobufCFieldDescriptor *field = protobuf_c_message_descriptor_get_field(type, next.number);
        uint32_t weight = field && field->type == PROTOBUF_C_TYPE_MESSAGE ? 8 : 1;
        if (random_below(random, total += weight) < weight)
            chosen = next;
    }
    return chosen;
}

bool protobuf_mutate(const ProtobufCMessageDescriptor *type, text_span packed, uint64_t *random, buf *out)
{
    enum { DROP, REPEAT, ADD, ADD_TOO, N_CHOICES = 10 };
    record old = pick_record(type, packed, random);
    const ProtobufCFieldDescriptor *field = protobuf_c_message_descriptor_get_field(type, old.number);
    uint32_t choice = field ? random_below(random, N_CHOICES) : ADD;
    const char *after = old.whole.data + old.whole.length;
    buf_append(out, packed.data, old.whole.data - packed.data);
    for (int n = choice == REPEAT ? 2 : choice == ADD || choice == ADD_TOO; n > 0; n--)
        buf_append(out, old.whole.data, old.whole.length);
    if (choice > ADD_TOO)
        put_field(field, (text_span){old.payload.data, old.is_counted ? old.payload.length : 0}, random, out);
    buf_append(out, after, packed.data + packed.length - after);
    if ((choice == ADD || choice == ADD_TOO) && type->n_fields)
        put_field(&type->fields[random_below(random, type->n_fields)], (text_span){"", 0}, random, out);
    return true;
}
