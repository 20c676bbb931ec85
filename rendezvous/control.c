#include "rendezvous/control.h"

#include <limits.h>
#include <signal.h>
#include <string.h>

enum { PORT_MAX = 65535, RANK_LIMIT = NODE_LIMIT * SLOT_LIMIT, ERRNO_MAX = 4095 };

static void code_interface(struct codec *codec, struct interface *interface)
{
    codec_text(codec, &interface->name);
    codec_fixed(codec, &interface->address, sizeof interface->address);
    codec_int(codec, &interface->prefix_bits, 0, 128);
    codec_int(codec, &interface->speed_mbps, 0, INT_MAX);
    codec_bool(codec, &interface->is_last_resort);
    codec_bool(codec, &interface->is_eligible);
}

static void code_node(struct codec *codec, struct node_info *node)
{
    codec_fixed(codec, &node->token, sizeof node->token);
    codec_fixed(codec, &node->machine, sizeof node->machine);
    codec_fixed(codec, &node->script, sizeof node->script);
    codec_text(codec, &node->name);
    codec_int(codec, &node->index, -1, NODE_LIMIT - 1);
    codec_int(codec, &node->slots, 1, SLOT_LIMIT);
    codec_int(codec, &node->min_nodes, 1, NODE_LIMIT);
    codec_int(codec, &node->max_nodes, 1, NODE_LIMIT);
    codec_int(codec, &node->port, 0, PORT_MAX);
    codec_int(codec, &node->store_port, 0, PORT_MAX);
    codec_bool(codec, &node->is_spare);
    codec_bool(codec, &node->has_gpus);
    codec_bool(codec, &node->has_nvswitch);
    codec_bool(codec, &node->has_rdma);
    node->interfaces = codec_array(codec, node->interfaces, &node->interface_count,
                                   sizeof *node->interfaces, INTERFACE_LIMIT);
    for (int i = 0; i < node->interface_count; i++)
        code_interface(codec, &node->interfaces[i]);
}

static void code_targets(struct codec *codec, struct control *message)
{
    message->targets = codec_array(codec, message->targets, &message->target_count,
                                   sizeof *message->targets, NODE_LIMIT);
    for (int i = 0; i < message->target_count; i++) {
        struct probe_target *target = &message->targets[i];
        codec_int(codec, &target->node, 0, NODE_LIMIT - 1);
        codec_int(codec, &target->interface, 0, INTERFACE_LIMIT - 1);
        codec_fixed(codec, &target->address, sizeof target->address);
        codec_int(codec, &target->port, 0, PORT_MAX);
        codec_fixed(codec, &target->token, sizeof target->token);
        codec_int(codec, &target->failure, 0, ERRNO_MAX);
    }
}

void control_code_addresses(struct codec *codec, struct address **addresses, int *count)
{
    *addresses = codec_array(codec, *addresses, count, sizeof **addresses,
                             CONTROL_LIMIT_BYTES / sizeof **addresses);
    codec_fixed(codec, *addresses, (size_t)*count * sizeof **addresses);
}

void control_code_placement(struct codec *codec, struct placement *placement)
{
    codec_int(codec, &placement->attempt, 0, INT_MAX / 2);
    codec_int(codec, &placement->restarts_used, 0, INT_MAX / 2);
    codec_amount(codec, &placement->lost_ms);
    codec_int(codec, &placement->node_rank, 0, NODE_LIMIT - 1);
    codec_int(codec, &placement->node_count, 1, NODE_LIMIT);
    codec_int(codec, &placement->first_rank, 0, RANK_LIMIT);
    codec_int(codec, &placement->world_size, 1, RANK_LIMIT);
    codec_fixed(codec, &placement->master_address, sizeof placement->master_address);
    codec_int(codec, &placement->master_port, 0, PORT_MAX);
    codec_int(codec, &placement->interface, 0, INTERFACE_LIMIT - 1);
    codec_bool(codec, &placement->disable_nvls);
    codec_bool(codec, &placement->disable_rdma);
}

static void code_exit(struct codec *codec, struct rank_exit *exit)
{
    codec_int(codec, &exit->local_rank, 0, SLOT_LIMIT - 1);
    codec_int(codec, &exit->code, 0, 255);
    codec_int(codec, &exit->signal, 0, NSIG - 1);
    codec_bool(codec, &exit->out_of_memory);
    codec_bool(codec, &exit->was_told_to_stop);
    codec_bool(codec, &exit->lost_a_peer);
    codec_bool(codec, &exit->was_failing);
    codec_amount(codec, &exit->failing_for_ms);
    codec_text(codec, &exit->last_words);
    codec_text(codec, &exit->log_path);
}

static void code_message(struct codec *codec, struct control *message)
{
    CODEC_ENUM(codec, message->type, CONTROL_TYPE_COUNT);
    codec_int(codec, &message->round, 0, INT_MAX);
    codec_int(codec, &message->code, 0, 255);
    codec_amount(codec, &message->sent_ms);
    codec_text(codec, &message->text);
    switch (message->type) {
    case CONTROL_JOIN:
        code_node(codec, &message->node);
        break;
    case CONTROL_PROBE:
    case CONTROL_PROBED:
        code_targets(codec, message);
        control_code_addresses(codec, &message->addresses, &message->address_count);
        break;
    case CONTROL_START:
        control_code_placement(codec, &message->placement);
        break;
    case CONTROL_RANK_EXIT:
        code_exit(codec, &message->exit);
        break;
    case CONTROL_VITALS:
        vitals_code(codec, &message->vitals);
        break;
    case CONTROL_WARNING:
        vitals_code_warning(codec, &message->warning);
        break;
    default:
        break;
    }
}

void control_encode(const struct control *message, struct buffer *out)
{
    struct codec codec = codec_writer(out);
    struct control copy = *message;
    code_message(&codec, &copy);
}

bool control_decode(const void *bytes, size_t length, struct arena *arena, struct control *message)
{
    struct codec codec = codec_reader(bytes, length, arena);
    *message = (struct control){0};
    code_message(&codec, message);
    return codec_read_all(&codec);
}

struct control control_copy(const struct control *message, struct arena *arena)
{
    struct buffer bytes = {0};
    struct control copy;
    control_encode(message, &bytes);
    control_decode(bytes.data, bytes.length, arena, &copy);
    buffer_free(&bytes);
    return copy;
}

bool token_equal(struct token a, struct token b)
{
    return memcmp(a.bytes, b.bytes, sizeof a.bytes) == 0;
}
