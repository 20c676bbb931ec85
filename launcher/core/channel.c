#include "launcher/core/channel.h"

#include <limits.h>

static void code_dial(struct codec *codec, struct dial *dial)
{
    CODEC_ENUM(codec, dial->role, DIAL_ROLE_COUNT);
    codec_text(codec, &dial->host);
    codec_fixed(codec, &dial->machine, sizeof dial->machine);
    control_code_addresses(codec, &dial->addresses, &dial->address_count);
    codec_int(codec, &dial->port, 0, UINT16_MAX);
    codec_int(codec, &dial->index, -1, NODE_LIMIT - 1);
    codec_int(codec, &dial->roster, 0, NODE_LIMIT);
    codec_bool(codec, &dial->is_late);
    codec_int(codec, &dial->succession.epoch, 0, INT_MAX);
    codec_int(codec, &dial->succession.first_node, 0, NODE_LIMIT - 1);
    codec_int(codec, &dial->succession.attempts, 0, INT_MAX);
    codec_int(codec, &dial->succession.restarts_used, 0, INT_MAX);
}

static void code_message(struct codec *codec, struct channel_message *message)
{
    CODEC_ENUM(codec, message->type, CHANNEL_TYPE_COUNT);
    codec_amount(codec, &message->sequence);
    codec_int(codec, &message->number, 0, INT_MAX);
    codec_int(codec, &message->code, 0, 255);
    codec_int(codec, &message->local_rank, 0, SLOT_LIMIT - 1);
    codec_text(codec, &message->text);
    codec_blob(codec, &message->bytes);
    switch (message->type) {
    case CHANNEL_JOB:
        job_code(codec, &message->job);
        break;
    case CHANNEL_DIAL:
    case CHANNEL_PREPARED:
    case CHANNEL_MEMBERSHIP:
    case CHANNEL_TIE:
        code_dial(codec, &message->dial);
        break;
    case CHANNEL_STARTED:
        control_code_placement(codec, &message->placement);
        break;
    case CHANNEL_VITALS:
        control_code_placement(codec, &message->placement);
        vitals_code(codec, &message->vitals);
        break;
    case CHANNEL_WARNING:
        vitals_code_warning(codec, &message->warning);
        break;
    default:
        break;
    }
}

void channel_encode(const struct channel_message *message, struct buffer *out)
{
    struct codec codec = codec_writer(out);
    struct channel_message copy = *message;
    code_message(&codec, &copy);
}

bool channel_decode(const void *bytes, size_t length, struct arena *arena,
                    struct channel_message *message)
{
    struct codec codec = codec_reader(bytes, length, arena);
    *message = (struct channel_message){0};
    code_message(&codec, message);
    return codec_read_all(&codec);
}

struct channel_message channel_copy(const struct channel_message *message, struct arena *arena)
{
    struct buffer bytes = {0};
    struct channel_message copy;
    channel_encode(message, &bytes);
    channel_decode(bytes.data, bytes.length, arena, &copy);
    buffer_free(&bytes);
    copy.bytes = (struct blob){0};
    return copy;
}
